"""The `robustness` command."""

import argparse
from collections.abc import Sequence

from ssl_framework.cli.options import (
    CLASSIFIERS,
    ENCODERS,
    SOURCES,
    Parser,
    add_data_options,
    add_encoder_options,
    out_folder,
)
from ssl_framework.errors import InputError, require_between, require_positive


def _parser(command: str) -> Parser:
    parser = Parser(command, "Measure a linear classifier's error on corrupted images and on renditions.")
    group = parser.add_argument_group("the classifier")
    which = group.add_mutually_exclusive_group(required=True)
    which.add_argument("--encoder", metavar="E", help=f"fit one on the features of {ENCODERS}")
    which.add_argument("--classifier", metavar="DIR", help=f"or use {CLASSIFIERS}")
    group.add_argument("--data", metavar="D", required=True, help=f"the clean, labelled images: {SOURCES}")
    group.add_argument("--split", help="the clean part to test on (val, or else test)")
    group.add_argument("--select", action="store_true", help="choose its penalty or lr on the validation corruptions")
    add_encoder_options(group)
    group = parser.add_argument_group("what to test it on")
    which = group.add_mutually_exclusive_group()
    which.add_argument("--corrupted", metavar="DIR", help="ImageNet-C's folders, or CIFAR-10-C's arrays")
    which.add_argument("--generate", action="store_true", help="or corrupt the data's own test images on the fly")
    group.add_argument("--renditions", metavar="DIR", help="ImageNet-R, or any folders of some of the classes")
    group.add_argument("--baseline", metavar="E", help="another encoder or classifier, whose errors normalise CE")
    parser.add_argument("--out", metavar="DIR", help="for the results (a new folder in runs/robustness)")
    parser.add_argument("--max_samples", type=int, help="the most images from each split and each test set (all)")
    parser.add_argument("--seed", type=int, default=0, help="decides the generated corruptions (0)")
    add_data_options(parser)
    return parser


def _check(options: argparse.Namespace) -> None:
    require_positive(max_samples=options.max_samples)
    require_between(0, seed=options.seed)
    has_corruptions = options.corrupted or options.generate
    if not (has_corruptions or options.renditions):
        raise InputError("There is nothing to test on. Add --corrupted DIR, --generate or --renditions DIR.")
    if (options.select or options.baseline) and not has_corruptions:
        raise InputError("--select and --baseline need corruptions. Add --corrupted DIR or --generate.")
    if options.classifier and (options.image_size or options.backbone):
        raise InputError("--image_size and --backbone go with --encoder, as --classifier is fitted already.")


def run(command: str, args: Sequence[str]) -> None:
    options = _parser(command).parse_args(args)
    _check(options)
    out = out_folder(options.out, command)
    # Imported only now, so that --help and a mistyped flag answer at once.
    from ssl_framework.cli.robustness_run import measure
    from ssl_framework.cli.tables import print_table
    from ssl_framework.evaluation.robustness import report

    result = measure(options)
    report.write_robustness(result, out)
    print_table(report.HEADER, report.summary_rows(result), text_columns=1)
    print(*report.notes(result), f"Wrote {out / 'robustness.json'} and {out / 'robustness.html'}", sep="\n")
