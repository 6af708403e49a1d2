"""Rehearsals of the long benchmarks on the CPU, at a tiny size, so that no typo wastes hours or a GPU's time."""

import re
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from PIL import Image
from scipy import stats

pytest.importorskip("ale_py")
pytest.importorskip("gymnasium")

from gymnasium.vector import SyncVectorEnv

from benchmarks import accuracy, atari, gpu, relic_claim, rrm_figures, shortcuts
from benchmarks.speed import __main__ as speed
from benchmarks.speed.clock import Clock
from benchmarks.speed.settings import NETWORKS
from ssl_framework import pretrain
from ssl_framework.agents.recall import Recall
from ssl_framework.backbones import backbone_names, build_backbone
from ssl_framework.backbones.libraries import is_timm_model
from tests.agents.tiny import agent
from tests.helpers import TEACHER, TINY, photos, write_folder
from tests.training.tape import TapeRecorder

pytestmark = pytest.mark.slow


@pytest.fixture
def rehearse(monkeypatch, capsys, photo_folder):
    def in_this_process(command, **_):
        speed.carry_out(command[-1])
        return CompletedProcess(command, 0)

    def run(*parts):
        gpu.main(["--device", "cpu", "--data", "small", "--photos", str(photo_folder), "--parts", *parts])
        return capsys.readouterr()

    for number, image in enumerate(photos(40)):
        Path(f"small/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(f"small/{number % 2}/{number}.png")
    monkeypatch.setattr(speed, "subprocess", SimpleNamespace(run=in_this_process))
    for name in ("speed.clock.WARM_UP", "speed.clock.ROUNDS", "speed.clock.TRIAL_ROUNDS", "gpu.ROUNDS", "gpu.STEPS"):
        monkeypatch.setattr(f"benchmarks.{name}", 1)
    return run


def test_each_network_is_timed_beside_lightlys(rehearse, monkeypatch):
    monkeypatch.setattr("benchmarks.speed.peers.at_its_best", lambda run, *given: run(0, Clock(*given)).result())
    for name, work in NETWORKS.items():
        backbone, side = ("timm/test_vit", 112) if name == "dino-photos" else ("small_cnn", 48)
        small = {"backbone": backbone, "image_size": min(work["cuda"]["image_size"], side), "batch": 2, "steps": 1}
        assert (
            is_timm_model(given.removeprefix("timm/"))
            if "/" in (given := work["cuda"]["backbone"])
            else given in backbone_names()
        )
        monkeypatch.setitem(work, "cuda", small)
    monkeypatch.setattr(speed, "network_table", lambda name, *_, made=speed.network_table: made(name, "cuda"))
    rows = re.findall(r"^\| (lightly|Ours).*? \| [\d,]+ \|", rehearse(*NETWORKS).out, re.MULTILINE)
    assert (rows.count("lightly"), rows.count("Ours")) == (4, 7)


def test_a_recipe_is_timed_with_its_views_share(rehearse, monkeypatch):
    assert {"simclr/cifar10", "mae/cifar10", "relic/cifar10", "fast/cifar10"} <= set(gpu.RECIPES)
    monkeypatch.setattr(gpu, "VIEWED", {"simclr/cifar10": 2, "simclr/imagenet": 2})
    monkeypatch.setattr(gpu, "built", partial(gpu.built, backbone="small_cnn", backbone_args=TINY["backbone_args"]))
    monkeypatch.setattr(gpu, "recorder_for", lambda _: TapeRecorder())
    assert len(re.findall(r"^\| `simclr/\w+` \| 2 \| \d.* \| \d+% \|", rehearse("views").out, re.MULTILINE)) == 2


def test_embedding_and_distillation_are_timed(rehearse, monkeypatch):
    small = {"model.teacher": TEACHER, "model.backbone": "small_cnn", "model.image_size": 16, "trainer.max_epochs": 1}
    for name, value in {"ENCODER": TEACHER, "EMBEDDED": 8, "DISTILLING": {"overrides": small}}.items():
        monkeypatch.setattr(gpu, name, value)
    printed = rehearse("embed", "distill").out
    assert re.search(r"`16-mixed` \| [\d,]+ \| (0\.999|1\.000)", printed)
    assert re.search(r"first step after \d+ s, [\d,]+ images a second at 16 px", printed)


def test_watching_a_run_is_timed(rehearse, monkeypatch):
    small = {"model.backbone": "small_cnn", "model.backbone_args": TINY["backbone_args"], "data.batch_size": 8}
    monkeypatch.setattr(gpu, "WATCHED", small | {"trainer.max_epochs": 3, "trainer.precision": "32-true"})
    assert re.search(r"An epoch takes [\d.]+ s, and [\d.]+ s unwatched", rehearse("watching").out)


@pytest.mark.needs("imagecorruptions")
def test_whole_runs_are_scored_beside_lightlys(monkeypatch, capsys):
    for number, image in enumerate(photos(32)):
        (folder := Path("small", "test" if number < 2 else "train", str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"{number}.png")
    small = {"model.backbone": "small_cnn", "model.backbone_args": TINY["backbone_args"], "data.batch_size": 8}
    monkeypatch.setattr(accuracy, "SMALL", {"trainer.max_epochs": 1, "trainer.precision": "32-true"} | small)
    flags = "--data small --device cpu --backbone small_cnn --epochs 1 --batch 8 --methods relic"
    accuracy.main(f"ours lightly fast recipes {flags}".split())
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert {row[0][2:]: len(row) for row in rows} == {"Run": 9, "ours": 5, "lightly": 5, "fast": 5, "relic": 9}


def test_shortcuts_are_timed_and_scored(capsys):
    write_folder(Path("few/train"), 40, "ab")
    shortcuts.main(["vit,drop,1", "--data", "few"])
    assert re.search(r"vit \| drop \| 1 \| \d+ \| [\d.]+%", capsys.readouterr().out)


def test_the_rrm_figures_keep_each_audit_and_are_drawn_after_the_last(monkeypatch, capsys):
    write_folder(Path("few/train"), 20, "ab")
    write_folder(Path("few/test"), 4, "ab", split="val")
    recipe = {"model": {"init_args": TINY | {"num_classes": 2}}, "data": {"batch_size": 8}, "trainer": {"max_steps": 1}}
    Path("tiny.yaml").write_text(yaml.dump(recipe))
    monkeypatch.setattr(rrm_figures, "recipes", lambda: {rrm_figures.SUPERVISED: Path("tiny.yaml")})
    monkeypatch.setattr(rrm_figures, "ENCODERS", ["simclr/cifar10-cpu"])
    untrained = [build_backbone("small_cnn", 16, widths=[4])]  # a second training would find the list empty
    monkeypatch.setattr(rrm_figures, "train", lambda *_, **__: untrained.pop())
    monkeypatch.setattr(rrm_figures, "load_encoder", lambda encoder: encoder)
    flags = ["--data", "few", "--subset", "32", "--out", "figures"]

    rrm_figures.main([*flags, "--recipes", "simclr/cifar10-cpu"])
    assert capsys.readouterr().out.endswith(f"wait for {rrm_figures.SUPERVISED}.\n")
    assert not list(Path("figures").glob("*.png"))
    write_folder(Path("more/train"), 21, "ab")
    write_folder(Path("more/test"), 4, "ab", split="val")
    others = {"--subset 16": "--subset was 32", "--trials 3": "--trials was 2", "--data more": "42 training images"}
    for other, reason in others.items():
        with pytest.raises(SystemExit, match=reason):
            rrm_figures.main([*flags, *other.split()])
    with pytest.raises(SystemExit):
        rrm_figures.main([*flags, "--subset", "40", "--out", "new"])
    assert "under the 40 training images" in capsys.readouterr().err
    rrm_figures.main(flags)
    assert re.findall(r"^\| (\w+)[^|]* \| (\d+) \|", capsys.readouterr().out, re.MULTILINE) == [
        ("Myrtle", "32"),
        ("Linear", "32"),
        ("Linear", "40"),
    ]
    assert {file.name for file in Path("figures").glob("*.png")} == {"rrm-1.png", "rrm-2.png"}


def test_the_figures_take_the_run_with_their_own_seed_though_another_is_newer(small_folder):
    recipe = {"model": {"class_path": "SimCLR", "init_args": TINY}, "data": {"batch_size": 8}}
    Path("tiny").write_text(yaml.dump(recipe | {"trainer": {"max_steps": 1, "limit_val_batches": 0}}))
    first = rrm_figures.train("tiny", str(small_folder), Path("runs"))
    other = pretrain("tiny", small_folder, overrides={"seed_everything": 1}, name="tiny", out="runs").folder
    assert rrm_figures.train("tiny", str(small_folder), Path("runs")).name == first.name != other.name


def test_the_claim_does_not_use_the_results_of_other_data(monkeypatch):
    def measure(penalty, seed, args):
        (args.out / f"{penalty}-{seed}").mkdir(exist_ok=True)
        return np.random.rand(len(relic_claim.MEASURES))

    def run(data):
        monkeypatch.setattr("sys.argv", ["relic_claim.py", "--data", data])
        relic_claim.main()

    monkeypatch.setattr(relic_claim, "measure", measure)
    for data, count in (("few", 20), ("more", 21)):
        write_folder(Path(data, "train"), count, "ab")
        write_folder(Path(data, "test"), 4, "ab", split="val")
    run("few")
    run("few")
    with pytest.raises(SystemExit, match="42 training images"):
        run("more")
    Path("runs/relic-claim/data.json").unlink()
    with pytest.raises(SystemExit, match=r"has results, but no data\.json"):
        run("more")


def test_the_claims_intervals_are_those_of_a_paired_t_test():
    values, baseline = np.random.default_rng(0).random((2, 4, len(relic_claim.MEASURES)))
    low, high = stats.ttest_rel(100 * values[:, 0], 100 * baseline[:, 0]).confidence_interval()
    assert relic_claim.row(values, baseline)[0] == f"{(low + high) / 2:+.1f} ± {(high - low) / 2:.1f}"


def test_an_agent_is_scored_beside_policies_that_cannot_see(monkeypatch, capsys):
    checkpoint = Path(__file__).parent / "released/agent-1.ckpt"
    monkeypatch.setattr("sys.argv", ["atari.py", str(checkpoint), "--episodes", "3"])
    atari.main()
    names = re.findall(r"^\| (.+) \| \d+ ± \d+ \|", capsys.readouterr().out, re.MULTILINE)
    *others, routine = names
    assert others == ["`relic`", "`relic`, blindfolded", "Random actions"]
    assert routine.startswith("The best routine: actions")


class Rhythm(Recall):
    """Pays for each step at which the action is that of the rhythm 1, 1, 3, 3, for eight steps."""

    def reset(self, **options):
        self.beat = 0
        return super().reset(**options)

    def step(self, action):
        self.beat += 1
        return np.zeros((36, 36), np.uint8), float(action == (3, 1, 1, 3)[self.beat % 4]), self.beat == 8, False, {}


def test_the_search_finds_the_routine_that_a_game_rewards(monkeypatch):
    player = agent()
    monkeypatch.setattr(player, "make_environments", lambda count: SyncVectorEnv([lambda: Rhythm(36)] * count))
    assert atari.best_routine(player, epsilon=0.0).tolist() == [1, 3, 2]


def test_a_blindfolded_agent_is_shown_only_its_first_frames(monkeypatch):
    player, shown = agent(), []
    monkeypatch.setattr(player, "policy", lambda *given, real=player.policy: shown.append(given[0]) or real(*given))
    for policy, changes in ((player.policy, True), (atari.blindfolded(player), False)):
        shown.clear()
        atari.returns(player, policy, 3, epsilon=0.0)
        assert any(not frames.equal(shown[0]) for frames in shown[1:]) == changes
