"""The options of `fit` and `validate` that no class brings. The parser and the help share them, without torch."""

from types import UnionType
from typing import NamedTuple

DEFAULT_ROOT_DIR = "runs"


class Option(NamedTuple):
    type: type | UnionType
    default: object
    help: str


OWN_OPTIONS = {
    "seed_everything": Option(bool | int, 0, "The seed, or true for a random one."),
    "name": Option(str | None, None, "The run's folder is ROOT/NAME/version_N. By default it is the method's name."),
    "minutes": Option(float | None, None, "Size the run so that it takes about this long."),
    "cpu_bfloat16": Option(
        bool, False, "If no precision is set, use bf16-mixed on a CPU that has bfloat16 instructions."
    ),
}

TRAINER_DEFAULTS = {
    "default_root_dir": DEFAULT_ROOT_DIR,
    "devices": 1,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,  # loggers get the whole config
}
