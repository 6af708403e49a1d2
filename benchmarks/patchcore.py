"""Score and time anomalib's PatchCore, with its default settings, as a peer for anomaly detection.

Install anomalib in an environment of its own: it needs an older jsonargparse than this project does.
"""

import argparse
import csv
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import anomalib
import torch
from anomalib.data import Tabular
from anomalib.engine import Engine
from anomalib.models import Patchcore
from lightning import seed_everything
from sklearn.metrics import roc_auc_score


def read_samples(manifest: Path) -> list[dict]:
    with manifest.open(newline="", encoding="utf-8") as file:
        samples = [
            {
                "image_path": str(manifest.absolute().parent / row["path"]),
                "label_index": int(row["label"] != "good"),
                "split": row["split"],
            }
            for row in csv.DictReader(file)
            if row["split"] in ("train", "test")
        ]
    if {(sample["split"], sample["label_index"]) for sample in samples} != {("train", 0), ("test", 0), ("test", 1)}:
        sys.exit(f"{manifest} needs train rows that are all good, and both good and defective test rows.")
    return samples


def measure(samples: list[dict], backbone: str, folder: str) -> str:
    # By default anomalib takes half of the test images to fit a threshold and to rescale and clip its scores.
    # AUROC needs only the raw scores, so that step is off, as are its own metrics, pictures and checkpoints.
    data = Tabular("manifest", samples, val_split_mode="none")
    model = Patchcore(backbone, post_processor=False, evaluator=False, visualizer=False)  # downloads the weights
    engine = Engine(default_root_dir=folder, limit_val_batches=0, barebones=True)
    start = time.perf_counter()
    engine.fit(model, datamodule=data)
    fitted = time.perf_counter()
    batches = engine.predict(model, datamodule=data)
    scores = torch.cat([batch.pred_score.flatten() for batch in batches]).cpu()
    scored = time.perf_counter()
    labels = torch.cat([batch.gt_label.flatten() for batch in batches]).cpu()
    assert len(data.train_data) + len(scores) == len(samples), "anomalib left out some images"
    return (
        f"anomalib {anomalib.__version__} PatchCore, {backbone}: image AUROC {roc_auc_score(labels, scores):.4f}, "
        f"fit {fitted - start:.1f} s ({len(data.train_data)} images), "
        f"score {scored - fitted:.1f} s ({len(scores)} images)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="A CSV file with the columns path, label and split.")
    parser.add_argument("--backbone", default="wide_resnet50_2", help="A timm ResNet, such as resnet50.a1_in1k.")
    parser.add_argument("--seed", type=int, default=0, help="For the order of the images and the coreset.")
    args = parser.parse_args()
    samples = read_samples(args.data)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        seed_everything(args.seed, verbose=False)
        line = measure(samples, args.backbone.removeprefix("timm/"), folder)
    print(line)


if __name__ == "__main__":
    main()
