"""The real W&B client. Its server's address is always a port of ours."""

import base64
import hashlib
import json
import os
import re
import shlex
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import wandb
import yaml
from PIL import Image

from ssl_framework.loggers.dashboard import _unsynced_parts
from tests.agents.tiny import TINY
from tests.commands import RUN, checkpoint, command, free_port, rows, signalled
from tests.loggers.wandb_files import offline_runs

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING"]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        yield
        wandb.teardown()


def synced_by(printed):
    (paths,) = re.findall(r"To upload it to W&B: wandb sync (.*)", printed)
    return [Path(path).absolute() for path in shlex.split(paths)]


@pytest.mark.needs("ale_py", "gymnasium")
def test_an_agents_episode_is_logged_as_a_video(cli):
    Path("tiny.yaml").write_text(yaml.dump({"model": {"init_args": TINY}}))
    cli("fit -c r2d2/recall-cpu -c tiny.yaml -c wandb --trainer.max_epochs 1")
    (part,) = offline_runs(Path("runs"))
    (film,) = part.files.rglob("*.gif")
    assert film.read_bytes() == Path("runs/r2d2/version_0/episode.gif").read_bytes()
    assert list(part.curves["val/return"]) == [3]


def test_everything_is_logged_offline_without_a_login(cli, tiny_fit, plots):
    printed = cli(f"{tiny_fit} -c wandb -c rrm --model.target_network true --trainer.logger.log_model true")
    assert "logging offline, as there is no login" in printed
    (part,) = offline_runs(RUN)
    assert synced_by(printed) == [part.files.parent.absolute()]
    assert (part.name, part.project, part.exit_code) == ("relic/version_0", "ssl-framework", 0)

    config = yaml.safe_load((RUN / "config.yaml").read_text())
    assert part.config["model"].items() >= config["model"]["init_args"].items()
    assert (part.config["data"], part.config["trainer"].keys()) == (config["data"], config["trainer"].keys())

    train = ("loss", "contrastive", "invariance", "lr", "ema_decay", "images_per_second", "probe_top1")
    val = ("loss", "probe_top1", "knn_top1", "rank")
    for name in [
        *(f"train/{n}" for n in train),
        *(f"val/{n}" for n in val),
        "rrm/memorization_gap",
        "rrm/finding_leak",
    ]:
        assert part.curves[name] == {row["step"]: row[name] for row in rows(RUN) if name in row} != {}

    for name in ("views", "neighbours", "embedding", "rrm"):
        ((file,),) = part.curves[f"pictures/{name}.filenames"].values()
        assert Image.open(part.files / file).tobytes() == Image.open(RUN / f"{name}.png").tobytes()

    (table,) = (json.loads(file.read_text())["data"] for file in part.files.rglob("verdict*.table.json"))
    audit = json.loads((RUN / "rrm.json").read_text())
    assert table == [list(row) for row in zip(audit["findings"] or ["none"], audit["verdict"], strict=True)]

    (entry,) = next(artifact for artifact in part.artifacts if artifact.type == "model").manifest.contents
    assert base64.b64decode(entry.digest) == hashlib.md5((RUN / "last.ckpt").read_bytes()).digest()


def test_a_resumed_job_continues_its_run_and_a_changed_one_does_not(cli, tiny_fit, monkeypatch):
    line = signalled(
        f"{tiny_fit} -c wandb --trainer.logger.project mine --trainer.log_every_n_steps 1 --name relic --ckpt_path last"
    )
    monkeypatch.setenv("SIGNAL_AT", "SIGTERM 2 0 self")
    with pytest.raises(SystemExit):
        cli(line)
    cli(line)
    printed = cli(f"fit --ckpt_path {RUN} --trainer.max_epochs 3 -c wandb")
    cli(f"fit --ckpt_path {RUN} --trainer.max_epochs 3 --model.lr 0.1")
    stopped, resumed, extended, changed = parts = offline_runs(Path())
    assert stopped.id == resumed.id == extended.id != changed.id
    assert [list(part.curves["train/loss"]) for part in parts] == [[0, 1], [2, 3, 4, 5], [6, 7, 8], [6, 7, 8]]
    assert (synced_by(printed), extended.project) == ([part.files.parent.absolute() for part in parts[:3]], "mine")
    assert not any(part.artifacts for part in parts)
    assert all(part.resumes for part in parts), "or syncing would number each part's rows from 0 again"


def test_parts_that_start_in_one_second_are_all_uploaded():
    names = {"20260101_000000-a": "a", "20260101_000000-a-1": "a", "20260101_000000-a-2": "a-2"}
    for name, run_id in names.items():
        (part := Path(f"wandb/offline-run-{name}")).mkdir(parents=True)
        (part / f"run-{run_id}.wandb").touch()
    assert _unsynced_parts(Path("wandb"), "a") == [f"wandb/offline-run-{name}" for name in list(names)[:2]]


def test_with_a_login_and_no_connection(cli, tiny_fit, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    assert re.search(r"logging offline, as 127\.0\.0\.1:\d+ can't be reached", cli(f"{tiny_fit} -c wandb"))
    assert offline_runs(RUN)[0].curves["val/rank"]


def test_with_a_login_that_the_server_refuses(cli, tiny_fit, monkeypatch):
    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(401)

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        printed = cli(f"{tiny_fit} -c wandb")
        server.shutdown()
    assert re.search("logging offline, as it answered.*401", printed)
    assert offline_runs(RUN)[0].curves["val/rank"]


def test_the_death_of_its_helper_process_does_not_end_the_run(tiny_fit):
    Path("killer.py").write_text(
        "import psutil\nfrom pytorch_lightning import Callback\n"
        "class Killer(Callback):\n"
        "    def on_validation_start(self, *_):\n"
        "        for child in psutil.Process().children():\n"
        f"            if 'wandb' in child.name(): child.send_signal({signal.SIGKILL.value})\n"
    )
    result = command(f"{tiny_fit} -c wandb --import killer.py --trainer.callbacks+ Killer")
    assert (result.returncode, result.stderr.count("W&B has stopped logging")) == (0, 1), result.stderr
    assert checkpoint(RUN)["global_step"] == 6


def test_the_example_sweep_runs_as_an_agent_would_start_it(cli, tiny_fit, monkeypatch):
    sweep = yaml.safe_load((Path(__file__).parents[2] / "examples/sweep.yaml").read_text())
    chosen = {name: range_.get("values", [range_.get("max")])[-1] for name, range_ in sweep["parameters"].items()}
    program, *words, last = sweep["command"]
    assert (program, last) == ("ssl-framework", "${args}")
    monkeypatch.setenv("WANDB_RUN_ID", "agents1d")
    small = [*shlex.split(tiny_fit)[3:], "--model.backbone=small_cnn"]
    cli(shlex.join([*words, *small, *(f"--{name}={value}" for name, value in chosen.items())]))
    (part,) = offline_runs(Path())
    assert part.id == "agents1d"
    assert part.curves[sweep["metric"]["name"]]
    assert {name: part.config["model"][name.removeprefix("model.")] for name in chosen} == chosen
