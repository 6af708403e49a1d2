import os
import re
from pathlib import Path

import pytest
import torch
import yaml
from torchvision.models import ResNet

from ssl_framework.runs.recipes import presets, recipes
from tests.commands import RUN, checkpoint, command, logged
from tests.helpers import TEACHER, assert_identical, write_folder

ROOT = Path(__file__).parents[2]

MY_MODULE = """
from torch import nn
from ssl_framework import Method, Output, losses, register_backbone

@register_backbone
def one_conv():
    return nn.Conv2d(3, 6, 3)

class Mine(Method):
    def __init__(self, temperature: float = 0.5, **kwargs):
        super().__init__(**kwargs)
        self.temperature = temperature

    def objective(self, batch):
        a, b = map(self.backbone, batch.views)
        return Output(losses.nt_xent_loss(a, b, self.temperature), a)
"""


def test_a_run_folder(cli, tiny_fit):
    printed = cli(tiny_fit)
    assert {"config.yaml", "metrics.csv", "last.ckpt"} <= {path.name for path in RUN.iterdir()}
    metrics = logged(RUN)
    assert {"train/loss", "train/contrastive", "train/invariance", "train/lr", "val/loss", "val/rank"} <= metrics.keys()
    assert re.search(rf"kNN, top-1 +{metrics['val/knn_top1']:.1%}", printed)

    # The command that it suggests gives the same scores again.
    cli(re.search(r"ssl-framework (validate .*)", printed)[1])
    again = logged(Path("runs/relic-validate/version_0"))
    for name in ("val/loss", "val/probe_top1", "val/probe_top5", "val/knn_top1", "val/rank"):
        assert again[name] == metrics[name]


def test_the_saved_config_repeats_the_run_in_a_new_folder(cli, tiny_fit):
    cli(f"{tiny_fit} --seed_everything 7")
    cli(f"fit -c {RUN}/config.yaml")
    cli(tiny_fit)
    first, repeat, other_seed = (checkpoint(RUN.with_name(f"version_{n}"))["state_dict"] for n in range(3))
    assert_identical(repeat, first)
    assert not torch.equal(other_seed["projector.0.weight"], first["projector.0.weight"])


def test_resuming_after_a_time_limit_gives_the_unbroken_run(cli, tiny_fit):
    Path("stop.py").write_text(
        "from pytorch_lightning import Callback\n"
        "class Stop(Callback):\n"
        "    def on_train_batch_end(self, trainer, *_): trainer.should_stop = trainer.global_step == 4\n"
    )
    cli(tiny_fit)
    cli(f"{tiny_fit} --import stop.py --trainer.callbacks+ Stop")
    assert checkpoint(RUN.with_name("version_1"))["global_step"] == 4
    assert "Epoch 2/2" in cli(f"{tiny_fit} --ckpt_path {RUN.with_name('version_1')}")
    assert_identical(checkpoint(RUN.with_name("version_1"))["state_dict"], checkpoint(RUN)["state_dict"])


def test_flags_win_over_the_checkpoint(cli, tiny_fit):
    cli(tiny_fit)
    flags = "--trainer.max_epochs 3 --model.alpha 0 --model.lr 0 --model.weight_decay 0.3"
    assert "model.alpha is 0.0, where the checkpoint had 0.5" in cli(f"fit --ckpt_path {RUN}/last.ckpt {flags}")
    resumed, metrics = checkpoint(RUN.with_name("version_1")), logged(RUN.with_name("version_1"))
    assert (resumed["global_step"], metrics["train/loss"]) == (9, metrics["train/contrastive"])
    assert resumed["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.3
    assert_identical(resumed["state_dict"]["projector.0.weight"], checkpoint(RUN)["state_dict"]["projector.0.weight"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.dim 5", "doesn't fit this model"),
        ("--model.optimizer sgd", "can't resume with sgd"),
        ("--data.batch_size 24 --trainer.max_epochs 4", "3 steps and this run's 2"),
        ("--seed_everything 1", "leave out --seed_everything"),
    ],
)
def test_flags_that_the_checkpoint_cannot_honour_are_refused(cli, tiny_fit, capsys, flags, message):
    cli(tiny_fit)
    with pytest.raises(SystemExit):
        cli(f"fit --ckpt_path {RUN} {flags}")
    assert message in capsys.readouterr().err
    assert list(RUN.parent.iterdir()) == [RUN]


def test_an_overlay_adds_to_the_checkpoints_own_config_from_anywhere(cli, tiny_fit, small_folder, monkeypatch):
    cli(f"{tiny_fit} -c best --data.source {os.path.relpath(small_folder)}")
    best = (RUN / "checkpoints/best.ckpt").absolute()
    monkeypatch.chdir(RUN)
    assert "kNN" in cli(f"validate --ckpt_path {best} -c knn")


def test_an_explicit_data_seed_wins_over_the_checkpoints(cli, tiny_fit):
    cli(tiny_fit)
    cli(f"fit --ckpt_path {RUN} --data.seed 7 --trainer.max_epochs 3")
    assert checkpoint(RUN.with_name("version_1"))["ImageDataModule"]["seed"] == 7


def test_the_final_scores_are_those_of_the_last_checkpoint(cli, tiny_fit):
    cli(f"{tiny_fit} --trainer.max_epochs 3 --trainer.check_val_every_n_epoch 2")
    cli(f"validate --ckpt_path {RUN}")
    assert logged(RUN)["val/loss"] == logged(Path("runs/relic-validate/version_0"))["val/loss"]


def test_changing_the_optimizer_alone_points_out_the_recipes_rate(cli, tiny_fit):
    assert "was chosen for its own optimizer" in cli(f"{tiny_fit} --model.optimizer lars")


def test_resuming_a_finished_run_says_so(cli, tiny_fit):
    cli(tiny_fit)
    before = (RUN / "metrics.csv").read_bytes()
    assert "already reached its end" in cli(f"fit --ckpt_path {RUN}")
    assert (list(RUN.parent.iterdir()), (RUN / "metrics.csv").read_bytes()) == ([RUN], before)


def test_flags_win_over_recipes_in_any_order(cli, capsys):
    with pytest.raises(SystemExit):
        cli("fit --data.batch_size 7 --model.views.blur 0.3 -c quickstart --print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["data"]["batch_size"] == 7
    assert config["model"]["init_args"]["views"].items() >= {"blur": 0.3, "grayscale": 0}.items()


@pytest.mark.parametrize(
    ("flags", "name", "key"),
    [
        ("--model.views.crop_scale null", "views", "crop_scale"),
        ("--model.views '{crop_scale: null}'", "views", "crop_scale"),
        ("--model.adaptation.train_blocks null", "adaptation", "train_blocks"),
    ],
)
def test_a_flag_can_set_one_key_of_a_dict_to_null(cli, tiny_fit, flags, name, key):
    cli(f"{tiny_fit} {flags}")
    assert yaml.safe_load((RUN / "config.yaml").read_text())["model"]["init_args"][name][key] is None


def test_editing_a_preset_of_views_keeps_the_rest_of_it(cli, tiny_fit):
    cli(f"{tiny_fit} --model.views overhead --model.views.flip 0")
    assert {(view["rotate"], view["flip"]) for view in checkpoint(RUN)["ssl_framework"]["views"]} == {(1, 0)}


def test_another_logger_leaves_the_run_folder_alone(cli, tiny_fit):
    logger = {"class_path": "WandbLogger", "init_args": {"offline": True, "save_dir": "."}}
    Path("logger.yaml").write_text(yaml.dump({"trainer": {"logger+": [logger]}}))
    import wandb

    for version in range(2):
        cli(f"{tiny_fit} -c logger.yaml --model.alpha {version}")
        wandb.finish()
    configs = [yaml.safe_load((RUN.with_name(f"version_{n}") / "config.yaml").read_text()) for n in range(2)]
    assert [config["model"]["init_args"]["alpha"] for config in configs] == [0, 1]
    assert len(list(Path("wandb").glob("offline-run-*"))) == 2
    wandb.teardown()


@pytest.mark.parametrize("folder", ["train/a", "train"])
def test_any_folder_replaces_a_recipes_data(cli, photo_folder, folder):
    printed = cli(
        f"fit -c simclr/cifar10-cpu --data.source {photo_folder / folder} --data.batch_size 8 --trainer.max_steps 1"
    )
    metrics = logged(Path("runs/simclr/version_0"))
    assert "train/loss" in metrics
    assert ("the data has no labels" in printed) == ("train/probe_top1" not in metrics) == (folder == "train/a")
    assert "val/rank" in metrics


NARROWER = {
    "amdim/imagenet": """--model.backbone_args '{"width": 4, "dim": 32, "depth": 1}'""",
    "bigbigan/imagenet": "--model.width 4 --model.hidden_dim 16",
    "cmc/imagenet": "--model.backbone_args.width 0.125 --model.negatives 64",
    "cpc/imagenet": "--model.context_width 8",
    "simclrv2/imagenet": "--model.backbone_args.width 0.125",
    "supervised/cifar10-wide-resnet": """--model.backbone_args '{"width": 1}'""",
}


NARROW_HEADS = dict.fromkeys(("barlowtwins", "vicreg"), "--model.hidden_dim 64 --model.dim 64")
NARROW_HEADS |= dict.fromkeys(("dino", "ibot", "dinov2"), "--model.hidden_dim 64 --model.prototypes 64")
NARROW_HEADS |= dict.fromkeys(("byol", "mocov3", "nnclr", "lejepa", "swav"), "--model.hidden_dim 64")
NARROW_HEADS |= {"mae": "--model.decoder_depth 1", "ijepa": "--model.predictor_depth 1"}


def shrunk(name):
    """Flags that make a recipe small enough to run here, and leave the rest of it as it is."""
    size = 32 if "cifar10" in name else 64  # at 32 px an ImageNet stem leaves MoCo's groups two values to normalise
    images = f"--model.image_size {size} --data.batch_size 4 --data.num_workers 0 --trainer.precision 32-true"
    steps = "--trainer.max_epochs 1 --trainer.limit_train_batches 1 --trainer.limit_val_batches 1"
    if name.startswith("distill/"):  # nothing is downloaded
        images += f" --model.teacher {TEACHER} --model.backbone small_cnn" + " --model.backbone_args null" * (
            "patches" in name
        )
    if name.startswith("adapt/"):
        images += f" --model.init_from {TEACHER}"
    arguments = yaml.safe_load(recipes()[name].read_text())["model"].get("init_args", {})
    if arguments.get("backbone", "").startswith("timm/vit"):
        images += " --model.backbone_args.depth 1 --model.backbone_args.embed_dim 96"
        images += " --model.image_size 56" * ("patch14" in arguments["backbone"])
    return f"{images} {NARROW_HEADS.get(name.partition('/')[0], '')} {NARROWER.get(name, '')} {steps}"


@pytest.fixture
def slim_resnets(monkeypatch):
    """One block in each stage, at an eighth of the width. test_backbones.py builds them whole."""

    def slim_stage(net, block, planes, blocks, *args, stage=ResNet._make_layer, **kwargs):
        return stage(net, block, planes // 8, 1, *args, **kwargs)

    monkeypatch.setattr(ResNet, "_make_layer", slim_stage)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in recipes() if not name.startswith("r2d2/")])
def test_every_recipe_runs_and_so_does_its_saved_config(cli, name, slim_resnets):
    write_folder(Path("few/train"), 2, "abcd")  # with more, encoding them would take most of the time
    write_folder(Path("few/test"), 1, "abcd", split="val")
    cli(f"fit -c {name} --data.source few {shrunk(name)}")
    (run,) = Path("runs").glob("*/version_0")
    scores = (
        {"val/top1"} if name.startswith(("linear/", "finetune/", "supervised/")) else {"val/probe_top1", "val/rank"}
    )
    scores -= {"val/probe_top1"} if name.startswith("adapt/") else set()  # it has its own checks
    assert {"train/loss", "val/loss", *scores} <= logged(run).keys()
    cli(f"validate -c {run}/config.yaml --ckpt_path {run}/last.ckpt")
    assert (
        logged(run.parent.with_name(f"{run.parent.name}-validate") / "version_0")["val/loss"] == logged(run)["val/loss"]
    )
    (run / "last.ckpt").unlink()  # tens of megabytes


def test_all_presets_stack_on_a_recipe(cli, tiny_fit):
    cli(f"{tiny_fit} --model.target_network true {' '.join(f'-c {name}' for name in presets())}")
    cli(f"fit -c {RUN}/config.yaml")
    assert {"train/ema_decay", "val/probe_top1", "val/knn_top1", "val/rank", "before/rank", "rrm/rrm_bound"} <= logged(
        RUN
    ).keys()
    assert (RUN.with_name("version_1") / "checkpoints" / "best.ckpt").is_file()


def test_a_preset_before_the_recipe_is_kept(cli, tiny_fit):
    assert "Untrained" in cli(tiny_fit.replace("fit ", "fit -c before-after ", 1))


def test_a_preset_replaces_the_recipes_callback(cli, tiny_fit):
    cli(f"{tiny_fit} -c probe --trainer.callbacks.weight_decay 0.25")
    assert checkpoint(RUN)["callbacks"]["OnlineProbe"]["optimizer"]["param_groups"][0]["weight_decay"] == 0.25


def test_recipes_lists_every_methods_four(cli):
    listed = {line.split()[0] for line in cli("recipes").splitlines() if line.startswith("  ")}
    kinds = ("imagenet", "cifar10", "cifar10-cpu", "folder")
    assert listed >= {f"{method}/{kind}" for method in ("relic", "simclr", "byol", "moco", "amdim") for kind in kinds}
    assert listed >= {"quickstart", "ddp", "wandb", "ema", "probe", "knn", "health"}
    assert cli("recipes quickstart") == (ROOT / "configs/quickstart.yaml").read_text()


@pytest.mark.parametrize(
    "line",
    [
        *("--help", "recipes", "rrm --help", "embed --help", "export --help", "evaluate -h", "predict -h"),
        *("robustness -h", "fit --help", "validate -h", "fit -c typo", "fit --data.source typo", "compare --data typo"),
    ],
)
def test_light_commands_and_mistyped_names_do_not_import_torch(line):
    result = command(line + " --encoder e" * ("compare" in line), fresh=True, PYTHONPROFILEIMPORTTIME="1")
    assert (result.returncode, "'typo'" in result.stderr) == ((2, True) if "typo" in line else (0, False))
    assert "ssl_framework.cli" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.slow
def test_a_users_method_and_backbone_come_through_import(small_folder):
    Path("code").mkdir()
    Path("code/mine.py").write_text(MY_MODULE)
    flags = (
        f"--model Mine --model.backbone one_conv --model.image_size 8 --data.source {small_folder} --data.batch_size 8"
    )
    fitted = command(f"fit --import code/mine.py {flags} --trainer.max_epochs 1")
    assert fitted.returncode == 0, fitted.stderr
    assert command(re.search(r"ssl-framework (validate .*)", fitted.stdout)[1]).returncode == 0
    refused = command("validate --ckpt_path runs/mine/version_0")
    assert refused.returncode == 2
    assert re.fullmatch(r"Using \S+config.yaml\.\nerror: .*--import MODULE.*\n", refused.stderr)
