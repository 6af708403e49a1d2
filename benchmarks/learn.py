"""`learn` against a tuned linear probe of the same encoder at the same size, on test images of new groups.

    python -m benchmarks.learn --data FOLDER [--minutes 10 --labels 200 --draws 1]

The folder has tiles/, solar-cells/, clothing/ and cifar10/, as docs/results.md lists them.
"""

import argparse
import csv
import hashlib
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchmetrics.functional.classification import binary_calibration_error

import ssl_framework as sf
from ssl_framework.backbones import Backbone
from ssl_framework.backbones.libraries import antialiased

Row = tuple[Path, str, str]  # an image, its label and its group
POOL, TESTED, MORE = 900, 400, 50
COLUMNS = ("Probe", "Antialiased probe", "learn", "Gain", "Its score minus the test's", "ECE", "Unfamiliar", "Seconds")


def by_group(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    return [row for row in rows if int(row[2]) % 10 >= 3], [row for row in rows if int(row[2]) % 10 < 3]


def tiles(data: Path) -> tuple[list[Row], list[Row]]:
    with (data / "tiles/tiles.csv").open() as file:
        return by_group([(data / "tiles" / row["path"], row["label"], row["group"]) for row in csv.DictReader(file)])


def solar_cells(data: Path) -> tuple[list[Row], list[Row]]:
    """The cells are numbered module by module, so a run of 60 stands in for a module."""
    lines = enumerate(map(str.split, (data / "solar-cells/labels.csv").read_text().splitlines()))
    return by_group(
        [(data / "solar-cells" / p, "defect" if float(x) else "sound", str(n // 60)) for n, (p, x, _) in lines]
    )


def class_folders(name: str) -> Callable[[Path], tuple[list[Row], list[Row]]]:
    def rows(folder: Path) -> list[Row]:
        return [(path, path.parent.name, str(path)) for path in sorted(folder.glob("*/*.jpg"))]

    return lambda data: (rows(data / name / "train"), rows(data / name / "test"))


SETS = {"tiles": tiles, "solar-cells": solar_cells} | {name: class_folders(name) for name in ("clothing", "cifar10")}


def pool_and_test(name: str, data: Path, pool: int = POOL) -> tuple[list[Row], list[Row]]:
    train, test = SETS[name](data)
    return random.Random(0).sample(train, min(pool, len(train))), random.Random(0).sample(test, min(TESTED, len(test)))


def manifest(file: Path, labelled: Sequence[Row], unlabelled: Sequence[Row] = ()) -> Path:
    with file.open("w", newline="") as out:
        rows = [*labelled, *((path, "", group) for path, _, group in unlabelled)]
        csv.writer(out).writerows([("path", "label", "group"), *rows])
    return file


def tuned_probe(encoder: Backbone, labelled: Sequence[Row], test: Sequence[Row]) -> float:
    """scikit-learn's logistic regression, with the penalty that is most accurate in grouped cross-validation."""
    (x, y, groups), (queries, answers, _) = (
        (sf.embed(encoder, list(paths)).features, labels, groups)
        for paths, labels, groups in (zip(*rows, strict=True) for rows in (labelled, test))
    )
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
    search = GridSearchCV(probe, {"logisticregression__C": np.logspace(-3, 1, 5)}, cv=GroupKFold(5))
    return search.fit(x, y, groups=groups).score(queries, answers)


@contextmanager
def remembering() -> Iterator[None]:
    """Encode each image once for each network. The draws share their images, and the results stay the same."""
    forward, known = Backbone.forward, dict[object, torch.Tensor]()

    def remembered(self: Backbone, images: torch.Tensor) -> torch.Tensor:
        keys = [(str(self.spec), hashlib.sha1(image.contiguous().numpy()).digest()) for image in images]
        if not self.spec:  # it is still being built
            return forward(self, images)
        if new := [row for row, key in enumerate(keys) if key not in known]:
            known.update(zip([keys[row] for row in new], forward(self, images[new]), strict=True))
        return torch.stack([known[key] for key in keys])

    with patch.object(Backbone, "forward", remembered):
        yield


def trial(
    args: argparse.Namespace, labelled: Sequence[Row], unlabelled: Sequence[Row], test: Sequence[Row]
) -> tuple[sf.Model, list[float]]:
    """A model, and its test score followed by the last four `COLUMNS`."""
    with tempfile.TemporaryDirectory() as folder:
        began, data = time.monotonic(), manifest(Path(folder, "images.csv"), labelled, unlabelled)
        model = sf.learn(data, encoder=args.encoder, image_size=args.size, minutes=args.minutes)
    seconds, found = time.monotonic() - began, sf.predict(model, [path for path, _, _ in test])
    hits = np.array([guess == label for guess, (_, label, _) in zip(found.classes, test, strict=True)])
    error = binary_calibration_error(torch.tensor(found.confidences), torch.tensor(hits), n_bins=10).item()
    assert found.unfamiliar is not None
    return model, [hits.mean(), model.score - hits.mean(), error, found.unfamiliar.mean(), seconds / 100]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--labels", nargs="+", type=int, default=[50, 200])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--encoder", default="hf/facebook/dinov2-small")
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--minutes", type=float, help="Runs with a budget encode every image anew.")
    args = parser.parse_args()
    encoder = sf.load_encoder(args.encoder, args.size)
    smoothed = sf.load_encoder(args.encoder, args.size, **antialiased(encoder))
    print(f"| Data | Labels | {' | '.join(COLUMNS)} | With {MORE} more, random | Chosen |")
    for name in args.sets:
        pool, test = pool_and_test(name, args.data.absolute())
        with nullcontext() if args.minutes else remembering():
            for count in args.labels:
                rows = []
                for draw in range(args.draws):
                    order = random.Random(draw).sample(pool, len(pool))
                    model, (score, *rest) = trial(args, order[:count], order[count:], test)
                    probe = tuned_probe(encoder, order[:count], test)
                    rows.append([probe, tuned_probe(smoothed, order[:count], test), score, score - probe, *rest])
                    if count == MORE:
                        picked = set(model.label_next[:MORE])
                        chosen = order[:count] + sorted(order[count:], key=lambda row: str(row[0]) not in picked)
                        for each in (order, chosen):
                            rows[-1].append(trial(args, each[: count + MORE], each[count + MORE :], test)[1][0])
                print(f"| {name} | {count} | {' | '.join(f'{100 * x:.1f}' for x in np.mean(rows, 0))} |", flush=True)


if __name__ == "__main__":
    main()
