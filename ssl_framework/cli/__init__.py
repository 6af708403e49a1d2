"""The `ssl-framework` command. Nothing heavy is imported until a command needs it."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from ssl_framework import __version__
from ssl_framework.errors import InputError, require_known

# name: (the module whose `run(command, args)` carries it out, its line in --help)
COMMANDS = {
    "fit": ("training", "Train an encoder, a classifier or an agent from a recipe."),
    "validate": ("training", "Measure a checkpoint on the validation split."),
    "evaluate": ("evaluate", "Score a frozen encoder: linear, kNN, few labels, geometry."),
    "predict": ("predict", "Label images with a classifier from evaluate or fit."),
    "robustness": ("robustness", "Measure errors on corrupted images and renditions."),
    "rrm": ("rrm", "Audit why an encoder's classifier generalises."),
    "embed": ("embed", "Write the features of images to a .npz or .csv file."),
    "export": ("export", "Write an encoder for plain timm, torchvision, torch or ONNX."),
    "recipes": ("recipes", "List the bundled recipes and callback presets."),
}


def main(argv: Sequence[str] | None = None) -> None:
    command, *args = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console without "η" is no reason to fail
    if command in ("-h", "--help", "--version"):
        _parser().parse_args([command])
    try:
        require_known("command", command, COMMANDS)
        import_module(f"{__name__}.{COMMANDS[command][0]}").run(command, args)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ssl-framework",
        description="Self-supervised pretraining of image encoders.",
        epilog="Start with: ssl-framework fit -c quickstart",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
