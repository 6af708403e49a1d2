"""The `ssl-framework` command: flags in, tables and short errors out. torch is imported only when it is needed."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from ssl_framework import __version__, clock
from ssl_framework.cli import commands, training
from ssl_framework.cli.flags import as_flags
from ssl_framework.errors import InputError, require_known

# name: (the function that carries it out, its line in the help)
COMMANDS = {
    "learn": (commands.learn, "Make a classifier from a few labels and many unlabelled images."),
    "fit": (training.train, "Train an encoder, a classifier or an agent from a recipe."),
    "validate": (training.train, "Measure a checkpoint on the validation split."),
    "evaluate": (commands.evaluate, "Score a frozen encoder: linear, kNN, few labels, geometry."),
    "compare": (commands.compare, "Rank several encoders on your labelled images."),
    "predict": (commands.predict, "Label images with a classifier from learn, evaluate or fit."),
    "search": (commands.search, "Find the images that are nearest to some queries."),
    "robustness": (commands.robustness, "Measure errors on corrupted images and renditions."),
    "diagnose": (commands.diagnose, "Find copies, leaks, shift and wrong labels in your images."),
    "rrm": (commands.audit, "Audit why an encoder's classifier generalises."),
    "embed": (commands.embed, "Write the features of images to a .npz or .csv file."),
    "export": (commands.export, "Write an encoder or classifier for plain timm, torchvision, torch or ONNX."),
    "recipes": (commands.list_recipes, "List the bundled recipes and callback presets."),
}


def main(argv: Sequence[str] | None = None) -> None:
    command, *args = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console without "η" is no reason to fail
    if command in ("-h", "--help", "--version"):
        about, start = "Self-supervised pretraining of image encoders.", "Start with: ssl-framework fit -c quickstart"
        parser = argparse.ArgumentParser("ssl-framework", description=about, epilog=start)
        parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
        listed = parser.add_subparsers(title="commands", metavar="COMMAND")
        for name, (_, summary) in COMMANDS.items():
            listed.add_parser(name, help=summary)
        parser.parse_args([command])
    if command in ("evaluate", "compare", "rrm", "diagnose"):
        # These make many small calls. Between them, torch's threads would spin and starve other jobs of the cores.
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    try:
        require_known("command", command, COMMANDS)
        with as_flags(command, args), clock.counting():
            COMMANDS[command][0](command, args)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
