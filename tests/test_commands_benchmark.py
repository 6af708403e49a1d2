"""benchmarks/commands.py, without the time that its commands take."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import commands
from ssl_framework import cli
from ssl_framework.cli.flags import arguments_for
from tests.helpers import write_folder


@pytest.fixture
def lines(monkeypatch):
    """The command lines that would be timed."""
    seen = []
    monkeypatch.setattr(commands, "timed", lambda words, _: seen.append(words) or commands.Timing(3, len(seen)))
    return seen


def test_every_command_has_a_case_whose_flags_exist():
    lines = [case.line.split() for case in commands.CASES.values()]
    assert {words[0] for words in lines} == cli.COMMANDS.keys() - {"recipes"}
    for command, *flags in lines:
        if (function := cli.COMMANDS[command][0].__name__) != "train":
            arguments_for(function, command, flags, True)


def test_a_case_runs_at_two_sizes_after_the_one_that_it_needs(lines, capsys):
    for split in ("train", "test"):
        write_folder(Path("clothing", split), per_class=4)
    commands.main(["predict", "export", "--data", ".", "--scale", "0.01"])
    assert [words[0] for words in lines] == ["evaluate", "predict", "evaluate", "predict", "export"]
    rows = capsys.readouterr().out.splitlines()[2:4]
    assert rows == ["| predict | 4 | 3.0 | 2.0 | 40 | 3.0 | 4.0 | 2.0x |", "| export | | 3.0 | 5.0 | | | | |"]


def test_the_features_name_images_that_the_checks_read(small_folder, cli):
    commands.write_features(Path("features.npz"), commands.in_folders(small_folder))
    assert "cleaned.csv" in cli("diagnose --features features.npz --out found")


def test_a_functions_time_leaves_out_its_imports(monkeypatch, tmp_path):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(commands, "time", clock)
    monkeypatch.syspath_prepend(tmp_path)
    Path("slow_inner.py").write_text("from benchmarks.commands import time\ntime.now += 10")
    Path("slow_outer.py").write_text("import slow_inner\nslow_inner.time.now += 100")

    def work():
        __import__("slow_outer")
        clock.now += 1

    assert (commands.without_imports(work), clock.now) == (1, 111)
    del sys.modules["slow_inner"], sys.modules["slow_outer"]


def test_a_command_is_timed_in_its_own_process_and_a_failure_is_shown(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    timing = commands.timed(["recipes"], tmp_path)
    assert 0 < timing.function < timing.command
    with pytest.raises(SystemExit, match="Failed: ssl-framework nothing"):
        commands.timed(["nothing"], tmp_path)
