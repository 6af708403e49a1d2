"""`fit` and `validate`, whose flags are overrides of a recipe."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ssl_framework
from ssl_framework.cli.commands import command_line, importing, labelling_command
from ssl_framework.cli.flags import import_users_module
from ssl_framework.cli.training_help import print_class_help, print_training_help
from ssl_framework.errors import InputError
from ssl_framework.runs.recipes import find_config
from ssl_framework.storage.locations import require_source

if TYPE_CHECKING:
    from ssl_framework.api.training import Validation

_DISTIL = "ssl-framework fit -c distill/folder --data.source FOLDER --minutes 10"


def train(command: str, args: Sequence[str]) -> None:
    arguments, modules = training_arguments(args)
    given = dict(word.partition("=")[::2] for word in arguments["overrides"])
    if "help" in given:
        print_training_help(command)
        raise SystemExit(0)
    # The commonest mistakes are refused before torch is imported.
    for recipe in arguments["recipe"]:
        find_config(recipe)
    for name in () if "print_config" in given else ("data.source", "data.labelled", "data.validation"):
        if given.get(name, "null") not in ("null", ""):
            require_source(given[name])
    with importing():
        from ssl_framework.api.training import pretrain, validate
        from ssl_framework.distributed import is_first_process
    for module in modules:
        import_users_module(module)
    if asked := next((name for name in given if name.endswith(".help")), None):
        print_class_help(command, asked.removesuffix(".help"), given[asked])
        raise SystemExit(0)
    if "print_config" in given:
        _print_config(command, arguments["recipe"], [each for each in arguments["overrides"] if each != "print_config"])
        raise SystemExit(0)
    result = pretrain(**arguments) if command == "fit" else validate(**arguments, out=True)
    if is_first_process() and result.folder and (result.folder / "config.yaml").is_file():
        print(result)
        if (checkpoint := result.folder / "last.ckpt").is_file():
            steps = _next_steps(result, checkpoint, modules)
            print("\nNext:", *(f"  {title:18}  {step}" for title, step in steps.items()), sep="\n")


def training_arguments(args: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The recipes and overrides, and the modules after --import. An override may be NAME=VALUE, as in Hydra."""
    found: dict[str, list[str]] = {"config": [], "import": [], "overrides": []}
    words = list(args)
    while words:
        word = re.sub(r"^-c=?(?=.)", "--config=", words.pop(0))
        name, equals, value = {"-c": "--config", "-h": "--help"}.get(word, word).partition("=")
        if not (equals or name.startswith("--")):
            raise InputError(f"Unknown option {word!r}. A recipe goes after -c.")
        if not equals and words and not re.match(r"--|-[ch]$", words[0]) and name not in ("--help", "--print_config"):
            equals, value = "=", words.pop(0)
        name = re.sub("^(crop_share|whole_image)$", r"model.\1", name.removeprefix("--"))  # as in the other commands
        if name not in ("config", "import"):
            found["overrides"].append(name + equals + value)
        elif not value:
            raise InputError(f"{word} needs a value after it.")
        else:
            found[name].append(value)
    return {"recipe": found["config"], "overrides": found["overrides"]}, found["import"]


def _print_config(command: str, recipes: Sequence[str], overrides: Sequence[str]) -> None:
    from ssl_framework.runs.config import as_yaml, parse
    from ssl_framework.runs.request import arrange, in_order

    request = arrange(recipes, in_order({}, overrides, {}), may_start_afresh=command == "fit")
    print(as_yaml(parse(request)), end="")


def _next_steps(result: "Validation", checkpoint: Path, modules: Sequence[str]) -> dict[str, str]:
    """What to try after a run, by its title."""
    from ssl_framework.methods import Classifier, Distillation

    steps = {
        "Measure it again": command_line(["validate", "--ckpt_path", checkpoint], modules),
        "Use it in Python": f"encoder = ssl_framework.load_encoder({str(checkpoint)!r})",
        "Export it": command_line(["export", "--encoder", checkpoint, "--out", "encoder"], modules),
    }
    verdict = result.verdict if isinstance(result, ssl_framework.Run) else None
    distils = isinstance(result.method, Distillation)
    if verdict and (verdict.outcome == "worse" or verdict.kept_step == 0):
        steps = {} if distils else {"Try distilling": _DISTIL}
    elif isinstance(result.method, Classifier):
        steps["Label images"] = labelling_command(checkpoint, modules)
    elif not getattr(result.method, "starts_pretrained", False) and not distils:
        steps["Train on your own"] = _DISTIL
    return steps | {"See what else": "ssl-framework recipes"}
