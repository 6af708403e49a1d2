"""The options of `fit` and `validate` that no class brings. The parser and the help share them, without torch."""

from typing import Any, NamedTuple

DEFAULT_ROOT_DIR = "runs"
DESCRIPTION = "Settings come from the checkpoint, then from each recipe in turn, then from the flags."
CONFIG_HELP = "A recipe, overlay or preset, by name or as a file."


class Option(NamedTuple):
    type: Any
    default: Any
    help: str


OWN_OPTIONS = {
    "seed_everything": Option(bool | int, 0, "The seed, or true for a random one."),
    "name": Option(str | None, None, "The run's folder is ROOT/NAME/version_N. By default it is the method's name."),
    # These two have been acted on before parsing. They are here for the help, and for configs that list them as null.
    "import": Option(str | None, None, "A module or .py file with your own methods or backbones."),
    "ckpt_path": Option(
        str | None,
        None,
        "A checkpoint or a run's folder, to resume or measure. 'last' is the newest of that name, if any.",
    ),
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
