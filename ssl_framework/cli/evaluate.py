"""The `evaluate` command."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from ssl_framework.cli.options import ENCODERS, SOURCES, Parser, add_data_options, add_encoder_options, out_folder
from ssl_framework.errors import require_between, require_positive


def run(command: str, args: Sequence[str]) -> None:
    parser = Parser(command, "Score a frozen encoder on labelled images, and save a linear classifier for `predict`.")
    parser.add_argument("--encoder", metavar="E", required=True, help=ENCODERS)
    parser.add_argument("--data", metavar="D", required=True, help=f"labelled images: {SOURCES}")
    parser.add_argument("--out", metavar="DIR", help="for the results (a new folder in runs/evaluate)")
    parser.add_argument("--split", help="the part to test on (val, or else test, or else a held-out tenth)")
    parser.add_argument("--max_samples", type=int, help="the most images from each split (all)")
    parser.add_argument("--seed", type=int, default=0, help="decides the subsets of labels and the folds (0)")
    add_encoder_options(parser)
    add_data_options(parser)
    options = parser.parse_args(args)
    require_positive(max_samples=options.max_samples)
    require_between(0, seed=options.seed)
    _evaluate(options, out_folder(options.out, command))


def _evaluate(options: argparse.Namespace, out: Path) -> None:
    # Imported only now, so that --help and a mistyped flag answer at once.
    from ssl_framework.cli.classifier import save_classifier
    from ssl_framework.cli.encoding import choose_device, decoding_for, labelled_splits, loader_for, open_encoder
    from ssl_framework.cli.tables import print_table
    from ssl_framework.data.sources import anchored
    from ssl_framework.evaluation import encode, evaluate_features
    from ssl_framework.evaluation.scores import report
    from ssl_framework.evaluation.scores.measure import require_classes

    device = choose_device(options.device)
    encoder = open_encoder(options.encoder, options).to(device)
    encoder.value_range = options.value_range or encoder.value_range
    splits = labelled_splits(options, decoding_for(encoder, options))
    require_classes(len(splits.classes))
    train, test = (encode(encoder, loader_for(encoder, split)).to(device) for split in (splits.train, splits.val))
    evaluation = evaluate_features(train, test, splits.classes, options.seed)
    about = {
        "encoder": options.encoder,
        "data": options.data,
        "split": splits.val_part,
        "image_size": encoder.image_size,
    }
    report.write_evaluation(evaluation, about, out)
    save_classifier(out, encoder, evaluation.classifier, splits.classes, anchored(options.data))

    print(report.setup(evaluation.scores, splits.val_part))
    print_table(report.HEADER, report.summary_rows(evaluation.scores), text_columns=2)
    imports = [f"--import={module}" for module in options.modules]
    predict = ["predict", "--classifier", str(out), "--data", "FOLDER", "--out", "labels.csv", *imports]
    print(f"Wrote {out / 'evaluation.json'} and {out / 'evaluation.html'}. To label new images:")
    print(f"  ssl-framework {shlex.join(predict)}")
