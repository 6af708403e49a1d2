"""The `predict` command."""

import argparse
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from ssl_framework.cli.options import CLASSIFIERS, SOURCES, Parser, add_data_options, add_import_option, out_file


def run(command: str, args: Sequence[str]) -> None:
    parser = Parser(command, "Label images with a classifier from `evaluate` or `fit`.")
    parser.add_argument("--classifier", metavar="DIR", required=True, help=CLASSIFIERS)
    parser.add_argument("--data", metavar="D", required=True, help=SOURCES)
    parser.add_argument("--out", metavar="F.csv", required=True, help="for each image's path, class and confidence")
    parser.add_argument("--split", help="only this part of the data, such as test (all)")
    add_import_option(parser)
    add_data_options(parser, labels=False)
    parser.set_defaults(image_size=None, backbone=None)
    options = parser.parse_args(args)
    _predict(options, out_file(options.out, options.data, [".csv"]))


def _predict(options: argparse.Namespace, out: Path) -> None:
    # Imported only now, so that --help and a mistyped flag answer at once.
    from ssl_framework.atomic import replacing
    from ssl_framework.cli.classifier import read_classifier
    from ssl_framework.cli.encoding import choose_device, every_image, loader_for, open_encoder
    from ssl_framework.evaluation.features import encoded_batches
    from ssl_framework.evaluation.tables import as_text, write_csv

    export, (head, *_), classes, _ = read_classifier(options.classifier)
    encoder = open_encoder(str(export), options).to(choose_device(options.device))
    parts, _ = every_image(encoder, options)
    rows: list[tuple[str, str, str]] = []
    for title, split in parts.items():
        name = split.namer(title)
        found: list[tuple[int, int, float]] = []
        for features, indices in encoded_batches(encoder, loader_for(encoder, split)):
            confidences, labels = head(features.values).softmax(1).max(1)
            found += zip(indices.tolist(), labels.tolist(), confidences.tolist(), strict=True)
        rows += [
            (as_text(name(index)), as_text(classes[label]), f"{share:.4f}") for index, label, share in sorted(found)
        ]
    with replacing(out) as partial:
        write_csv(partial, ["path", "class", "confidence"], rows, chain.from_iterable(rows))
    print(f"Wrote the classes of {len(rows):,} images to {out}.")
