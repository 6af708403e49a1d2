"""The options of `fit` and `validate` that no class brings. The parser and the help share them, without torch."""

from typing import Annotated, TypedDict

from ssl_framework.options import options_of

DEFAULT_ROOT_DIR = "runs"


class _Own(TypedDict):
    seed_everything: Annotated[bool | int, "The seed, or true for a random one.", 0]
    name: Annotated[str | None, "The run's folder is ROOT/NAME/version_N. By default it is the method's name."]
    minutes: Annotated[float | None, "Size the run so that the whole command takes this long."]
    plan: Annotated[bool, "Choose the sizes, batch and rate that aren't set, from the device and the data.", False]
    cpu_bfloat16: Annotated[bool, "If no precision is set, use bf16-mixed on a CPU with bfloat16 instructions.", False]


OWN_OPTIONS = options_of(_Own)
TRAINER_DEFAULTS = {
    "default_root_dir": DEFAULT_ROOT_DIR,
    "devices": 1,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,  # loggers get the whole config
}
