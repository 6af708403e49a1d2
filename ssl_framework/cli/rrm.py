"""The `rrm` command."""

import argparse
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ssl_framework.cli.options import (
    ENCODERS,
    MANY,
    SOURCES,
    Parser,
    add_data_options,
    add_encoder_options,
    out_folder,
)
from ssl_framework.errors import InputError, require_positive

_NOISE: dict[str, tuple[type, str]] = {
    "eta": (float, "the share of labels to corrupt (0.05)"),
    "trials": (int, "the number of noisy trials (20)"),
    "noise": (str, "'other' moves a label to another class (the default); 'uniform' draws from all classes"),
    "seed": (int, "decides the noise and the augmentations (0)"),
}
_CLASSIFIER: dict[str, tuple[type, str]] = {
    "classifier": (str, "ridge (the default), linear or mlp"),
    "penalty": (float, "ridge: the penalty for each sample, on standardised features (1e-4)"),
    "optimizer": (str, "linear and mlp: adam (the default) or sgd"),
    "loss": (str, "linear and mlp: cross_entropy (the default) or squared"),
    "lr": (float, "linear and mlp: the constant rate (2e-4 for adam, 0.1 for sgd)"),
    "weight_decay": (float, "linear and mlp (1e-6)"),
    "epochs": (int, "linear and mlp (100)"),
    "batch_size": (int, "linear and mlp (512)"),
    "standardize": (bool, "linear and mlp: standardise the features first"),
    "hidden_dim": (int, "mlp: the width of its hidden layer (64)"),
}
_SWITCHES = {
    "convergence": "show the bounds as trials accumulate (Figure D.2)",
    "random_labels": "fit fully random labels (Table D.1)",
    "margin": "compute the margin bound for least squares (Lemma F.1)",
    "refit": "refit with each test point under a random label (Theorem 3.2)",
}


def _parser() -> Parser:
    parser = Parser("rrm", "Split a classifier's generalization gap into robustness, rationality and memorization.")
    group = parser.add_argument_group("what to audit (several are shown side by side)")
    group.add_argument("--encoder", metavar="E", help=ENCODERS, **MANY)
    group.add_argument("--features", metavar="F.npz", help="files of {train,test}_{features,labels}", **MANY)
    about = (
        "a supervised or finetune recipe, trained again for each trial; --model.*, --trainer.* and --data.batch_size"
    )
    group.add_argument("--recipe", metavar="R", help=f"{about} edit it", **MANY)
    group.add_argument("--out", metavar="DIR", help="for rrm.json and report.html (a new folder in runs/rrm)")
    group = parser.add_argument_group("for --encoder and --recipe")
    group.add_argument("--data", metavar="D", help=f"labelled images: {SOURCES}")
    group.add_argument("--max_samples", type=int, help="the most images from each split (all)")
    add_encoder_options(group)
    add_data_options(group)
    group = parser.add_argument_group("the audit")
    for name, (kind, text) in (_NOISE | _CLASSIFIER).items():
        how: dict[str, Any] = {"action": "store_const", "const": True} if kind is bool else {"type": kind}
        group.add_argument(f"--{name}", help=text, **how)
    group = parser.add_argument_group("the paper's experiments")
    group.add_argument(
        "--sweep_eta", type=float, metavar="ETA", help="repeat at these noise levels (Figure D.1)", **MANY
    )
    group.add_argument(
        "--copies", type=int, metavar="T", help="repeat with T augmented copies of each image (Figure 5)", **MANY
    )
    for name, text in _SWITCHES.items():
        group.add_argument(f"--{name}", action="store_true", help=text)
    return parser


def run(command: str, args: Sequence[str]) -> None:
    own, recipe_flags = _set_recipe_flags_apart(args)
    options = _parser().parse_args(own, argparse.Namespace(recipe_flags=recipe_flags))
    _check_sources(options)
    # Imported only now, so that --help and a mistyped flag answer at once.
    from ssl_framework.cli.encoding import choose_device
    from ssl_framework.cli.rrm_inputs import planned_audits
    from ssl_framework.cli.rrm_summary import print_audits
    from ssl_framework.evaluation.rrm.audit import plan
    from ssl_framework.evaluation.rrm.report import write_report

    settings = plan(
        options.sweep_eta,
        options.copies,
        options.margin or options.refit,
        **{n: getattr(options, n) for n in _NOISE | _CLASSIFIER},
    )
    device, out = choose_device(options.device), out_folder(options.out, command)
    audits = {}
    for name, audit in planned_audits(options, settings, device).items():
        try:
            audits[name] = audit()
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        write_report(audits, out)  # each time, so that a failure further on loses nothing
    print_audits(audits)
    print(f"Wrote {out / 'rrm.json'} and {out / 'report.html'}")


def _set_recipe_flags_apart(args: Sequence[str]) -> tuple[list[str], list[str]]:
    own: list[str] = []
    theirs: list[str] = []
    words = iter(args)
    for word in words:
        if re.match(r"--(model\.|trainer\.|data\.(batch_size|num_workers))", word):
            theirs += [word] if "=" in word else [word, *islice(words, 1)]
        else:
            own.append(word)
    return own, theirs


def _check_sources(options: argparse.Namespace) -> None:
    if options.recipe_flags and not options.recipe:
        raise InputError(f"{options.recipe_flags[0]} goes with --recipe, and does nothing without one. Leave it out.")
    require_positive(image_size=options.image_size, max_samples=options.max_samples)
    has_images, has_features = options.encoder or options.recipe, options.encoder or options.features
    if not has_images and not has_features:
        raise InputError(
            "There is nothing to audit. Give --features F.npz, or --data D with --encoder E or --recipe R."
        )
    if has_images and not options.data:
        flag = "--encoder" if options.encoder else "--recipe"
        raise InputError(f"{flag} needs labelled images. Add --data with a dataset's name or a folder.")
    if options.copies and options.features:
        raise InputError("--copies augments images, and a features file has none. Use --encoder and --data.")
    for name in ("data", "max_samples", "value_range"):
        if getattr(options, name) and not has_images:
            raise InputError(f"--{name} goes with --encoder, and does nothing for a features file. Leave it out.")
    for name in ("image_size", "backbone", "copies"):
        if getattr(options, name) and not options.encoder:
            raise InputError(f"--{name} goes with --encoder, and does nothing without one. Leave it out.")
    for name in (*_CLASSIFIER, "margin", "refit"):
        if getattr(options, name) and not has_features:
            raise InputError(f"--{name} is for classifiers on frozen features. A recipe has its own settings.")
