"""Two real processes over gloo against one."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import ranks
from tests.commands import free_port, python
from tests.helpers import VARIANTS, assert_identical, fashion, stop_at, tiny, write_folder, write_shards

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two_ranks")]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    write_shards(out / "shards", [30, 1, 17, 25])
    write_folder(out / "photos", 10, classes="ab", enlarge=True)
    for bad in ("a/3.png", "b/7.png"):
        (out / "photos" / bad).write_bytes(b"")
    with contextlib.chdir(out):
        for name in ranks.SHARDED:
            ranks.resumable(name, None, stop_at(2))
            Path("last.ckpt").rename(f"{name}.ckpt")
    port = free_port()
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launch += ["--start-method=fork", "--run-path"]  # so that the ranks needn't import torch again
    result = python(
        "-m", *launch, ranks.__file__, out, cwd=out, PYTHONPATH=str(Path(__file__).parents[1]), HOME=str(out)
    )
    assert result.returncode == 0, result.stderr
    return [torch.load(out / f"{rank}.pt", weights_only=True) | {"out": out} for rank in (0, 1)]


@pytest.mark.parametrize("name", ranks.SHARDED)
def test_a_run_that_goes_on_in_shards_saves_what_one_rank_would(both, name):
    found, expected = both[0]["sharded"][name], ranks.resumable(name)
    for part in ("weights", "moments"):
        torch.testing.assert_close(found[part], expected[part], atol=1e-5, rtol=1e-5)
    assert found["held"] < 0.8 * expected["held"]


def test_ranks_share_a_commands_encoding_and_find_what_one_would(both):
    out = both[0]["out"]
    assert [results["commands"] for results in both] == [ranks.commands(out)] * 2
    alone, shared = (dict(np.load(out / f"features-{count}.npz")) for count in (1, 2))
    torch.testing.assert_close(shared.pop("features"), alone.pop("features"))
    np.testing.assert_equal(shared, alone)


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_ranks_give_the_gradients_of_one_with_twice_the_batch(both, variant):
    expected = ranks.gradients(variant)
    assert expected.abs().max() > 1e-4
    torch.testing.assert_close(both[0]["gradients"][variant], expected, atol=1e-9, rtol=1e-7)


@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_targets_queues_and_probes_stay_equal_while_views_differ(both, variant):
    first, second = (results["training"][variant] for results in both)
    assert_identical((first["state"], first["probe"]), (second["state"], second["probe"]))
    assert not torch.equal(first["views"][0], second["views"][0])


@pytest.mark.parametrize("variant", ranks.SYNCHRONISED)
def test_a_run_on_two_ranks_is_the_run_on_one_with_batch_norm_and_all(both, variant):
    torch.testing.assert_close(both[0]["whole runs"][variant], ranks.whole_run(variant), atol=1e-5, rtol=1e-5)


def test_an_adaptation_on_two_ranks_is_the_one_on_one(both):
    expected = ranks.adaptation()
    for results in both:
        torch.testing.assert_close(results["adaptation"], expected, atol=1e-5, rtol=1e-5)


def test_batch_norm_is_synchronised_except_where_the_papers_keep_it_apart():
    apart = {"MoCo", "InfoMin", "InsDis", "CMC", "PIRL", "AMDIM", "LinearEval"}
    assert {type(m).__name__ for m in map(tiny, VARIANTS) if not m.sync_batchnorm} == apart


@pytest.mark.parametrize("variant", ranks.SCORED)
def test_scores_do_not_depend_on_the_number_of_ranks(both, variant):
    expected = ranks.scores(variant)
    assert {"val/probe_top1", "val/knn_top1", "val/rank", "rrm/c_dc"} <= expected.keys()
    assert ("val/top1" in expected) == (variant in ("linear", "finetune", "supervised"))
    assert both[0]["scores"][variant] == both[1]["scores"][variant] == pytest.approx(expected, rel=1e-5)


def test_a_seed_repeats_each_ranks_views(both):
    for results in both:
        assert_identical(results["views again"], results["training"]["byol"]["views"])


def test_batches_without_labels_hang_nothing(both):
    assert {"val/probe_top1", "val/knn_top1", "val/rank"} <= {*both[0]["without labels"]} & {*both[1]["without labels"]}


def test_ranks_and_workers_share_out_uneven_shards(both):
    for loader, expected in enumerate((72, 73)):  # training drops the short batch
        first, second = (results["streamed"][loader] for results in both)
        assert [len(indices) for indices, _ in first] == [len(indices) for indices, _ in second]
        indices, images = map(torch.cat, zip(*first, *second, strict=True))
        indices, images = indices[indices >= 0], images[indices >= 0]
        assert len(indices) == len(indices.unique()) == expected
        assert_identical(images, fashion().train.images[indices])


def test_a_bad_file_on_one_rank_hangs_nothing_and_is_known_to_both(both):
    steps, skipped = both[0]["bad files"]
    assert (steps, [name[-7:] for name in skipped]) == (2, ["a/3.png", "b/7.png"])
    assert both[1]["bad files"] == (steps, skipped)


def test_a_memory_bank_takes_every_ranks_embeddings(both):
    assert_identical([results["bank"] for results in both], [ranks.bank()] * 2)


def test_ranks_share_the_teachers_pass_and_its_cache(both):
    (first, again), (second, second_again) = (results["teacher"] for results in both)
    assert (first["encoded"], second["encoded"], again["encoded"], second_again["encoded"]) == (12, 12, 0, 0)
    alone = ranks.teacher("alone")
    for each in (first, second, again, second_again):
        torch.testing.assert_close(each["features"], alone["features"])


def test_ranks_choose_one_length_and_give_one_verdict(both):
    first, second = (results["sized"] for results in both)
    assert first == second
    assert first["chosen"] == first["steps"] > 3
    assert first["images"] == 41


def test_one_rank_downloads_while_the_other_waits(both):
    assert [results["downloads"] for results in both] == [[False], [True]]


def test_ranks_wait_for_the_first_beyond_the_timeout_of_collectives(both):
    assert [results["patience"] for results in both] == [[0, 1]] * 2


def test_ddp_broadcasts_no_queue_or_bank(both):
    assert {name.rpartition(".")[2] for name in both[0]["broadcast"]} & {"vectors", "running_mean"} == {"running_mean"}


def test_shuffling_crosses_ranks_and_is_undone(both):
    assert torch.cat([results["unshuffled"] for results in both]).tolist() == list(range(32))
    assert both[0]["dealt"].max() >= 16
