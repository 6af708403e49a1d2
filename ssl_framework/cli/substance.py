"""Which settings make a run what it is, as opposed to where it runs and how it is watched."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

LENGTH = {"trainer.max_epochs", "trainer.max_steps"}

TRAINING = (
    "max_epochs",
    "max_steps",
    "limit_train_batches",
    "overfit_batches",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "precision",
    "sync_batchnorm",
)
_INCIDENTAL_MODEL = ("compile", "checkpoint_activations", "replay_budget_gb")
_INCIDENTAL_DATA = ("batch_size", "num_workers", "root")


def substance(config: Mapping[str, Any], method: type, devices: int) -> dict[str, Any]:
    """The settings of a parsed config that a resumed run must share with its checkpoint, by their flags' names."""
    model, data, trainer = config["model"], config.get("data", {}), config["trainer"]
    settings = {"model": method.__name__, "seed_everything": config["seed_everything"]}
    settings |= {f"model.{name}": value for name, value in _arguments(model).items() if name not in _INCIDENTAL_MODEL}
    settings |= {f"data.{name}": value for name, value in data.items() if name not in _INCIDENTAL_DATA}
    settings |= {f"trainer.{name}": trainer[name] for name in TRAINING}
    settings |= {"data.batch_size x devices": data["batch_size"] * devices} if data else {"devices": devices}
    settings["EMAUpdate.decay"] = None
    callbacks = trainer["callbacks"] or []
    for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
        kind = callback["class_path"].rpartition(".")[2]
        settings |= {f"{kind}.{name}": v for name, v in _arguments(callback).items() if not name.startswith("every_n_")}
    return settings


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """In words, by setting. One that only one side has is a callback's, or an option of a later release."""
    pairs = (pair for name in now if name in saved for pair in _differing(name, saved[name], now[name]))
    return {
        name: f"{name} is {json.dumps(new)}, where the checkpoint had {json.dumps(old)}" for name, old, new in pairs
    }


def _differing(name: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in new:
            yield from _differing(f"{name}.{key}", old[key], new[key])
    elif old != new:
        yield name, old, new


def _arguments(instance: Mapping[str, Any]) -> dict[str, Any]:
    return instance.get("init_args", {}) | instance.get("dict_kwargs", {})
