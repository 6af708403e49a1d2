"""What can be predicted from frozen features. Each module here that has a `TASK` adds one, and needs no listing."""

import pkgutil
from importlib import import_module

from ssl_framework.data import Splits
from ssl_framework.evaluation.tasks import classify
from ssl_framework.evaluation.tasks.task import Answers, Evaluation, Score, Task

__all__ = ["DEFAULT", "Answers", "Evaluation", "Score", "Task", "other_tasks", "task_for", "task_named"]

DEFAULT = classify.TASK


def other_tasks() -> list[Task]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [module.TASK for module in modules if getattr(module, "TASK", DEFAULT) is not DEFAULT]


def task_named(name: str) -> Task:
    return next(task for task in (DEFAULT, *other_tasks()) if task.name == name)


def task_for(splits: Splits) -> Task:
    """The task that a source's labels ask for."""
    return next(task for task in (*other_tasks(), DEFAULT) if task.suits(splits))
