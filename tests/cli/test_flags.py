"""The command line is a thin layer: its flags and help are the functions' signatures and docstrings."""

import ast
import inspect
import re
from pathlib import Path

import docstring_parser
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ssl_framework as sf
from ssl_framework.cli.flags import arguments_for
from ssl_framework.cli.training import training_arguments
from ssl_framework.runs.signatures import config_signature
from tests.commands import RUN, checkpoint

FUNCTIONS = {"rrm": "audit"} | {
    name: name for name in ("compare", "diagnose", "embed", "evaluate", "export", "predict", "robustness", "search")
}


@pytest.mark.parametrize(("command", "function"), FUNCTIONS.items())
def test_each_argument_is_a_flag_with_its_description(cli, capsys, monkeypatch, command, function):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit, match="0"):
        cli(f"{command} --help")
    printed, function = capsys.readouterr().out, getattr(sf, function)
    names = inspect.signature(function).parameters.keys() - {"overrides"}
    assert set(re.findall(r"^  --(\w+)", printed, re.MULTILINE)) == names | {"import"}
    described = {each.arg_name: each.description for each in docstring_parser.parse(function.__doc__).params}
    assert [name for name in names if described[name] not in printed] == []


def test_lists_switches_and_numbers_keep_their_syntax():
    line = "--encoder a 2024 --encoder null --sweep_eta 0.1 0.2 --copies 1 --copies=2 --margin --labels False"
    line += " --value_range -1 4095 --recipe r --model.lr 0.1 --trainer.max_epochs=2 --import m n --standardize"
    assert arguments_for("audit", "rrm", line.split(), needs_out=False) == (
        {
            "encoder": ["a", "2024", "null"],
            "recipe": ["r"],
            "sweep_eta": [0.1, 0.2],
            "copies": [1, 2],
            "margin": True,
            "standardize": True,
            "labels": False,
            "value_range": [-1, 4095],
            "overrides": ["model.lr=0.1", "trainer.max_epochs=2"],
        },
        ["m", "n"],
    )


@given(st.lists(st.tuples(st.sampled_from(["model.lr", "name", "trainer.callbacks+"]), st.text(), st.integers(0, 2))))
def test_an_override_means_the_same_in_each_spelling(settings):
    words = []
    for name, value, spelling in settings:
        spellings = [[f"--{name}={value}"], [f"{name}={value}"], [f"--{name}", value]]
        words += spellings[0 if value.startswith("-") else spelling]
    expected = {"recipe": ["a", "b"], "overrides": [f"{name}={value}" for name, value, _ in settings]}
    assert training_arguments(["-c", "a", *words, "--config=b", "--import", "m"]) == (expected, ["m"])


def test_an_override_without_dashes_works(cli, tiny_fit):
    cli(f"{tiny_fit} trainer.max_epochs=1")
    assert checkpoint(RUN)["global_step"] == 3


def test_no_message_below_the_command_line_names_a_flag():
    package, found = Path(sf.__file__).parent, []
    for file in set(package.rglob("*.py")) - set(package.glob("cli/*.py")):
        texts = (n.value for n in ast.walk(ast.parse(file.read_bytes())) if isinstance(n, ast.Constant))
        found += [text for text in texts if isinstance(text, str) and re.search(r"(?<!docker run)\s`?--[a-z]", text)]
    assert found == []


def test_the_help_of_fit_has_the_flags_of_its_parser(cli, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit, match="0"):
        cli("fit -c quickstart --help")
    printed = capsys.readouterr().out
    names = {*config_signature().parameters, "help", "config", "import", "ckpt_path", "print_config", "model.help"}
    assert set(re.findall(r"^  (?:-\w[^,]*, )?--([\w.]+)", printed, re.MULTILINE)) == names
    assert re.search(r"--trainer.log_every_n_steps VALUE\s+How often[^\n]*\w\. By default 10\.\n", printed)
    assert re.search(r"--data.batch_size VALUE\s+Images on each device. By default 256\.", printed)
