from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from ssl_framework import ImageDataModule
from ssl_framework.callbacks import Pictures, Throughput
from ssl_framework.evaluation import Features
from ssl_framework.loggers import FolderLogger
from ssl_framework.loggers.folder import MetricsFile, read_metrics
from ssl_framework.loggers.pictures import as_png, curves
from ssl_framework.reports import pictures
from tests.commands import RUN, rows
from tests.helpers import Hook, fit, photos, tiny


def test_pictures_and_curves_land_in_the_run_folder(cli, tiny_fit, plots):
    cli(f"{tiny_fit} -c rrm")
    for name in ("views", "neighbours", "embedding", "rrm", "curves"):
        assert len(Image.open(RUN / f"{name}.png").getcolors(2**24)) > 50
    lines = {line.get_label(): line for axes in curves(read_metrics(RUN / "metrics.csv")).axes for line in axes.lines}
    assert lines["val/rank"].get_xydata().tolist() == [
        [r["step"] + 1, r["val/rank"]] for r in rows(RUN) if "val/rank" in r
    ]


def test_the_views_of_photos_stand_beside_their_originals(photo_folder, monkeypatch):
    drawn = {}
    monkeypatch.setattr(pictures, "grid", lambda columns, originals: drawn.update(columns=columns, originals=originals))
    plain = {"crop_scale": [1.0, 1.0], "flip": 0, "jitter": 0, "grayscale": 0, "blur": 0}
    method = tiny("simclr", views=[plain, plain | {"solarize": 1}])
    fit(method, Pictures(), datamodule=ImageDataModule(photo_folder, 8, num_workers=0), limit_val_batches=0)
    original, same, solarised, *_ = (column.float() for column in drawn["columns"])
    assert (drawn["originals"], len(drawn["columns"])) == (1, 9)
    assert (original - same).abs().mean() < 0.5 * (original - solarised).abs().mean()


def test_jobs_that_start_together_get_folders_of_their_own():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: FolderLogger("runs", "job").log_dir, range(40)))) == 40


@settings(suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.dictionaries(st.sampled_from(["a", "b,c", 'é"']), st.floats(allow_nan=False)), min_size=1, max_size=6)
)
def test_every_row_is_on_disk_at_once_and_a_cut_one_is_dropped(logged):
    path, logged = Path("metrics.csv"), [row | {"step": step} for step, row in enumerate(logged)]
    file = MetricsFile(path)
    for row in logged:
        file.add(row)
    path.write_bytes(path.read_bytes() + b"1,2,3,4")
    assert [{name: float(cell) for name, cell in row.items()} for row in read_metrics(path)] == logged


def test_throughput_leaves_out_validation(monkeypatch):
    now, seen = [0.0], []
    monkeypatch.setattr("ssl_framework.callbacks.progress.perf_counter", lambda: now[0])
    clock = Hook(
        on_train_batch_start=lambda *_: now.append(now.pop() + 0.5),
        on_validation_batch_start=lambda *_: now.append(now.pop() + 100),
        on_train_epoch_end=lambda t, _: seen.append(t.callback_metrics["train/images_per_second"]),
    )
    fit(tiny("simclr"), clock, Throughput(), max_epochs=2, val_check_interval=3, log_every_n_steps=4)
    assert seen == [16, 16]


def test_neighbours_are_the_nearest_by_cosine_and_never_the_image_itself():
    images, features = photos(4, 96, 96), torch.tensor([[1.0, 0], [0, 1], [9, 1], [1, 1]])
    expected = pictures.grid([images[[index]] for index in (0, 2, 3, 1)], set_apart=1)
    assert pictures.neighbours(features, images, queries=1) == expected


def test_the_embedding_separates_what_is_separate_and_shows_names_as_text():
    labels, names = torch.arange(20) % 2, [r"$\bad{$", "_\N{CJK UNIFIED IDEOGRAPH-732B}"]
    figure = pictures.embedding(Features(torch.eye(5)[labels] + 0.01 * torch.randn(20, 5), labels), names)
    first, second = (torch.tensor(line.get_xdata()) for line in figure.axes[0].lines)
    assert (first[:, None] - second).abs().min() > 1
    assert [text.get_text() for text in figure.legends[0].texts] == names
    assert as_png(figure)
