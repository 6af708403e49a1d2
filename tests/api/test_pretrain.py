"""`pretrain` and `validate` are `fit` and `validate`, with recipes, a run's folder and the checks on resuming."""

from pathlib import Path

import pytest
import torch
import yaml

import ssl_framework as sf
from ssl_framework.callbacks import KNNMonitor
from ssl_framework.losses import nt_xent_loss
from tests.agents.tiny import TINY as TINY_AGENT
from tests.commands import RUN, checkpoint, history, logged, python, trained_state
from tests.helpers import TINY, assert_identical, fashion, stop_at, tiny

pytestmark = pytest.mark.slow

SMALL = {"model.backbone_args": TINY["backbone_args"], "model.image_size": 16, "data.batch_size": 16}
SMALL |= {"trainer.max_epochs": 2}
BRIEF = {"data.batch_size": 16, "trainer.max_epochs": 2}


@pytest.fixture
def pretrain(small_folder):
    def run(*more, overrides=(), data=small_folder, **options):
        return sf.pretrain(["relic/cifar10-cpu", *more], data, overrides=SMALL | dict(overrides), **options)

    return run


def own_method():
    class Mine(sf.Method):
        def __init__(self, temperature=0.5, **kwargs):
            super().__init__(**kwargs)
            self.temperature = temperature

        def objective(self, batch):
            a, b = map(self.backbone, batch.views)
            return sf.Output(nt_xent_loss(a, b, self.temperature), a)

    torch.manual_seed(0)
    return Mine(temperature=0.3, **TINY)


def test_it_is_the_command_bit_for_bit(cli, tiny_fit, pretrain):
    printed = cli(f"{tiny_fit} -c before-after -c rrm")
    run = pretrain("before-after", "rrm")
    assert (run.folder, run.checkpoint) == (RUN.with_name("version_1"), RUN.with_name("version_1") / "last.ckpt")
    assert_identical(trained_state(run.folder), trained_state(RUN))
    assert (run.folder / "config.yaml").read_text() == (RUN / "config.yaml").read_text()
    assert history(run.folder) == history(RUN)
    assert run.metrics == logged(run.folder) == sf.Run(run.folder).metrics
    assert str(run).replace("version_1", "version_0") in printed
    assert run.audit.gaps.test == pytest.approx(run.metrics["rrm/test"])
    assert_identical(run.encoder.state_dict(), run.method.backbone.state_dict())


def test_it_shows_its_scores_and_pictures_and_can_be_copied(pretrain, plots):
    run = pretrain("before-after", out="elsewhere", name="1e-3")
    page = run._repr_html_()
    assert (run.folder, page.count("<img")) == (Path("elsewhere/1e-3/version_0"), 4)
    assert f"<td>{run.metrics['before/ridge_top1']:.1%}</td><td>{run.metrics['after/ridge_top1']:.1%}</td>" in page
    run.save("copy")
    assert_identical(sf.Run("copy").encoder.state_dict(), run.encoder.state_dict())
    with pytest.raises(sf.InputError, match="isn't empty"):
        run.save("copy")


def test_validate_repeats_the_scores_and_writes_only_when_asked(pretrain, plots):
    run = pretrain("rrm")
    files = set(Path().rglob("*"))
    again = sf.validate(run)
    assert (again.folder, set(Path().rglob("*"))) == (None, files)
    for name in ("val/loss", "val/probe_top1", "val/knn_top1", "val/rank", "rrm/rrm_bound"):
        assert again.metrics[name] == run.metrics[name]
    again.save("saved")
    assert logged(Path("saved"))["val/loss"] == run.metrics["val/loss"]
    assert sf.validate(run, out="out").folder == Path("out/relic-validate/version_0")


def test_a_cell_that_is_run_again_resumes_and_a_changed_one_is_refused(pretrain):
    whole = pretrain()
    assert checkpoint(pretrain(name="job", ckpt_path="last", callbacks=[stop_at(4)]).folder)["global_step"] == 4
    for _ in range(2):
        resumed = pretrain(name="job", ckpt_path="last")
        assert resumed.folder.resolve() == Path("runs/job/version_0").resolve()
        assert_identical(trained_state(resumed.folder), trained_state(whole.folder))
    with pytest.raises(sf.InputError, match=r"model.lr is 0.5, where .* Choose another `name`"):
        pretrain(name="job", ckpt_path="last", overrides={"model.lr": 0.5})
    assert checkpoint(sf.pretrain(ckpt_path=whole, overrides={"trainer.max_epochs": 3}).folder)["global_step"] == 9


def test_a_method_of_ones_own_gets_a_folder_resumes_and_validates(small_folder):
    whole = sf.pretrain(method=(method := own_method()), data=small_folder, overrides=BRIEF)
    assert (whole.folder, whole.method) == (Path("runs/mine/version_0"), method)
    model = yaml.safe_load((whole.folder / "config.yaml").read_text())["model"]
    assert (model["class_path"], model["init_args"]["temperature"]) == ("Mine", 0.3)
    assert sf.validate(whole.folder).metrics["val/knn_top1"] == whole.metrics["val/knn_top1"]

    job = {"data": small_folder, "overrides": BRIEF, "name": "job", "ckpt_path": "last"}
    sf.pretrain(method=own_method(), callbacks=[stop_at(2)], **job)
    with pytest.raises(sf.InputError, match=r"model.temperature is 0.9, where the checkpoint had 0.3"):
        sf.pretrain(method=type(method)(temperature=0.9, **TINY), **job)
    with pytest.raises(sf.InputError, match=r"model.lr is 0.9, where the checkpoint had null"):
        sf.pretrain(method=type(method)(temperature=0.3, lr=0.9, **TINY), **job)
    assert_identical(trained_state(sf.pretrain(method=own_method(), **job).folder), trained_state(whole.folder))


def test_a_built_method_replaces_the_recipes_and_its_config_runs_from_the_command_line(cli, small_folder):
    run = sf.pretrain("relic/cifar10-cpu", small_folder, method=tiny("moco-v2"), overrides=BRIEF)
    cli(f"validate --ckpt_path {run.folder}")
    assert logged(Path("runs/moco-validate/version_0"))["val/loss"] == run.metrics["val/loss"]


def test_images_in_memory(pretrain):
    images, labels = fashion().train.images[:80].numpy(), fashion().train.labels[:80].numpy() % 2
    run = pretrain(data=images[:32], labelled=(images[32:], labels[32:]))
    assert (checkpoint(run.folder)["global_step"], "val/probe_top1" in run.metrics) == (4, True)
    assert sf.validate(run).metrics["val/knn_top1"] == run.metrics["val/knn_top1"]
    with pytest.raises(sf.InputError, match=r"`data\.source` was in memory"):
        sf.validate(run.folder)
    with pytest.raises(sf.InputError, match=r"`data\.labelled` was in memory"):
        sf.validate(run.folder, overrides={"data.source": images[:32]})


def test_other_data_replaces_all_of_the_runs_sources(pretrain, small_folder, photo_folder):
    arrays = fashion().train.images[:32].numpy()
    run = pretrain(data=arrays, labelled=small_folder, overrides={"data.num_workers": 0})
    expected = sf.validate(run.folder, overrides={"data.source": photo_folder, "data.labelled": None}).metrics
    assert expected["val/loss"] != run.metrics["val/loss"]
    assert sf.validate(run, photo_folder).metrics == expected
    assert sf.validate(run, overrides={"data.source": photo_folder, "data.labelled": None}).metrics == expected


@pytest.mark.parametrize("flag", ["fast_dev_run true", "max_epochs 0", "limit_train_batches 0"])
def test_a_fit_that_leaves_no_folder_still_succeeds(cli, tiny_fit, flag):
    assert "Files are in" not in cli(f"{tiny_fit} --trainer.{flag}")
    assert not RUN.exists()


def test_a_method_of_ones_own_that_started_from_an_encoder_resumes_in_place(pretrain, small_folder):
    method = type(own_method())(init_from=pretrain())
    stopped = sf.pretrain(method=method, data=small_folder, overrides=BRIEF, callbacks=[stop_at(2)])
    resumed = sf.pretrain(ckpt_path=stopped)
    assert (resumed.folder, checkpoint(resumed.folder)["global_step"]) == (stopped.folder, 6)


def test_a_callback_object_replaces_the_recipes(pretrain):
    run = pretrain(callbacks=[mine := KNNMonitor(k=1)])
    assert [callback for callback in run.method.trainer.callbacks if isinstance(callback, KNNMonitor)] == [mine]


@pytest.mark.needs("ale_py", "gymnasium")
def test_an_agent_is_pretrained_the_same_way():
    run = sf.pretrain("r2d2/recall-cpu", overrides={"model": {"init_args": TINY_AGENT}, "trainer.max_epochs": 1})
    assert sf.validate(run).metrics["val/return"] == run.metrics["val/return"]
    assert "val/return" in sf.pretrain(method=sf.R2D2(**TINY_AGENT), overrides={"trainer.max_epochs": 1}).metrics
    assert "data" not in yaml.safe_load((run.folder / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"overrides": {"trainer.max_epoch": 1}},
            "option 'trainer.max_epoch'. Did you mean 'trainer.max_epochs'",
        ),
        ({"overrides": {"epochs": 1}}, "Did you mean 'trainer.m"),
        ({"overrides": {"model.lr": "fast"}}, "model.lr must be a number"),
        ({"overrides": {"data.batch_size": 99}}, "Set `data.batch_size` to 48 or less"),
        ({"overrides": {"trainer.callbacks+": [KNNMonitor()]}}, "Give callback objects as `callbacks`"),
        ({"overrides": {"model.batch_size": 8}}, "Did you mean 'data.batch_size'"),
        ({"data": torch.utils.data.DataLoader([0])}, "give its dataset"),
        ({"method": sf.SimCLR}, "Give a built method"),
        ({"method": tiny("simclr")}, "Pass those settings to its constructor"),
        ({"ckpt_path": "last"}, "`ckpt_path='last'` needs `name=NAME`"),
    ],
)
def test_bad_input_names_arguments_and_leaves_nothing_behind(pretrain, options, message):
    with pytest.raises(sf.InputError) as error:
        pretrain(**options)
    assert message in str(error.value)
    assert (" --" in str(error.value), Path("runs").exists()) == (False, False)


def test_in_a_script_on_two_ranks_both_get_the_run(small_folder):
    overrides = SMALL | {"trainer.devices": 2}
    Path("script.py").write_text(f"""
import os, ssl_framework as sf
run = sf.pretrain(["relic/cifar10-cpu", "ddp", "rrm"], {str(small_folder)!r}, overrides={overrides})
open(os.environ["LOCAL_RANK"], "w").write(f"{{run.folder}} {{run.encoder.dim}}")
""")
    result = python("script.py")
    assert result.returncode == 0, result.stderr
    assert [Path(rank).read_text() for rank in "01"] == [f"{RUN} 16"] * 2


def test_a_method_in_the_recipes_place_is_pointed_out(small_folder):
    with pytest.raises(sf.InputError, match="as `method=`"):
        sf.pretrain(tiny("simclr"), small_folder)


def test_a_rate_from_the_finder_is_in_the_config(small_folder):
    (method := tiny("simclr", warmup_epochs=0)).hparams["lr"] = 0.003  # as `Tuner.lr_find` leaves it
    run = sf.pretrain(method=method, data=small_folder, overrides=BRIEF | {"trainer.log_every_n_steps": 1})
    again = sf.pretrain(run.folder / "config.yaml")
    first, second = ([row["train/lr"] for row in history(each.folder) if "train/lr" in row] for each in (run, again))
    assert (first, first[0]) == (second, pytest.approx(0.003))
