"""Options are declared once and reach every function, and a job reads its encoder's file once."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ssl_framework as sf
from ssl_framework.api.options import FeatureOptions
from ssl_framework.encoders import weights
from ssl_framework.options import options_of
from tests.helpers import TEACHER, write_folder

READERS = ("evaluate", "compare", "diagnose", "audit", "robustness", "embed")
RUN = str(Path(TEACHER).with_name("held-out-1.ckpt"))  # a classifier's

NEW_OPTION = """
import contextlib, inspect, io, json, sys
import ssl_framework as sf
from ssl_framework.cli import main

found = {}
for command in ("evaluate", "compare", "diagnose", "rrm", "robustness", "embed", "export"):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    found[command] = "--depth DEPTH How many blocks to keep. By default 3." in " ".join(printed.getvalue().split())
found["without torch"] = "torch" not in sys.modules
for function in (sf.evaluate, sf.compare, sf.diagnose, sf.audit, sf.robustness, sf.embed, sf.export):
    found[f"{function.__name__}()"] = inspect.signature(function).parameters["depth"].default == 3

from ssl_framework.api import inputs
inputs.read_encoder = lambda source, depth: sys.exit(print(json.dumps(found | {"used": depth == 5})))
main(["embed", "--encoder", "any", "--data", ".", "--out", "f.npz", "--depth", "5"])
"""


@pytest.mark.slow
def test_one_new_line_in_a_group_reaches_every_function_flag_and_help():
    shutil.copytree(Path(sf.__file__).parent, "ssl_framework", ignore=shutil.ignore_patterns("*.npz"))
    file, line = Path("ssl_framework/api/options.py"), '    depth: Annotated[int, "How many blocks to keep.", 3]\n'
    file.write_text(file.read_text().replace("    image_size:", f"{line}    image_size:"))
    environment = os.environ | {"PYTHONPATH": str(Path.cwd())}
    found = json.loads(subprocess.check_output([sys.executable, "-c", NEW_OPTION], env=environment))
    assert (len(found), [name for name, has_it in found.items() if not has_it]) == (16, [])


def test_every_function_that_reads_labels_takes_every_option_and_predict_those_that_it_can_use():
    for name in READERS:
        assert options_of(FeatureOptions).keys() <= inspect.signature(getattr(sf, name)).parameters.keys()
    lacking = options_of(FeatureOptions).keys() - inspect.signature(sf.predict).parameters.keys()
    assert lacking == {
        "image_size",
        "backbone",
        "backbone_args",
        "labels",
        "group_column",
        "label_column",
        "label_separator",
        "mask_column",
        "mask_folder",
        "minus_one_is_class",
    }


def test_a_mistyped_keyword_is_refused_with_the_nearest():
    with pytest.raises(TypeError, match=r"embed\(\) got .* 'imagesize'. Did you mean 'image_size'"):
        sf.embed(TEACHER, "set", imagesize=8)


def test_embed_reads_a_table_with_a_row_for_each_label(cli):
    files = sorted(write_folder(Path("set"), 3, "ab").rglob("*.png"))
    Path("tags.csv").write_text("path,label\n" + "".join(f"{file},x\n{file},y\n" for file in files))
    with pytest.raises(sf.InputError, match="`label_separator='\\|'` keeps all"):
        sf.embed(TEACHER, "tags.csv")
    assert "of 6 images" in cli(f"embed --encoder {TEACHER} --data tags.csv --label_separator '|' --out f.npz")


@pytest.mark.parametrize("option", [{"labels": False}, {"crop_share": 1.0}, {"label_column": "kind"}])
def test_features_refuse_options_that_would_do_nothing(option):
    for function in (sf.evaluate, sf.diagnose):
        with pytest.raises(sf.InputError, match="encoded already"):
            function(features=Path(TEACHER).with_name("features.npz"), **option)


@pytest.mark.parametrize(
    "job",
    [
        lambda source: sf.evaluate(source, "set", checks=False),
        lambda source: sf.compare([source], "set", repeats=1),
        lambda source: sf.diagnose(source, "set"),
        lambda source: sf.audit(source, "set", eta=0.2, trials=1, copies=[1], checks=False),
        lambda source: sf.robustness(source, "set", renditions="set"),
        lambda source: sf.robustness(classifier=source, data="set", renditions="set"),
        lambda source: sf.embed(source, "set"),
        lambda source: sf.predict(source, "set"),
        lambda source: sf.export(source, "out"),
        lambda source: sf.export(classifier=source, out="out"),
    ],
)
@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_a_job_reads_its_encoders_file_once(monkeypatch, job, kind):
    write_folder(Path("set"), 6, "abc")
    source, reads = RUN if kind == "checkpoint" else sf.export(classifier=RUN, out="model").folder, []

    def counted(read):
        return lambda file, *args, **options: reads.append(Path(file).name) or read(file, *args, **options)

    monkeypatch.setattr(torch, "load", counted(torch.load))
    monkeypatch.setattr(weights, "load_file", counted(weights.load_file))
    job(source)
    assert reads == ["held-out-1.ckpt" if kind == "checkpoint" else "model.safetensors"]
