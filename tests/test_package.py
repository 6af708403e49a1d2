"""The wheel, built from the sdist, as a user gets it. scripts/check_release.sh also installs its dependencies."""

import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from ssl_framework.runs.recipes import overlays, presets, recipes
from tests.commands import RUN, logged

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("package")]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("build") / "source"
    # Without a leftover egg-info, which would supply files that the settings forget.
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "version_*", "site"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True, capture_output=True)
    (file,) = source.glob("dist/*.whl")
    return file


def test_it_holds_one_top_level_package_with_all_its_files(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    own = (path for path in (ROOT / "ssl_framework").rglob("*") if path.is_file() and path.suffix != ".pyc")
    expected = {path.relative_to(ROOT).as_posix() for path in own}
    expected |= {f"ssl_framework/_configs/{name}.yaml" for name in recipes() | overlays()}
    expected |= {f"ssl_framework/_presets/{name}.yaml" for name in presets()}
    assert names - {"ssl_framework/_presets/README.md"} == expected
    assert "ssl_framework/py.typed" in names


def test_the_quickstart_learns_from_it_beside_a_callbacks_py_and_prints_only_what_matters(wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("environment", symlinks=True)
    python = tmp_path / "environment/bin/python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel], check=True)
    # Our dependencies, but not the editable install among them, which only a .pth file of theirs would activate.
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    Path("callbacks.py").write_text("raise SystemExit('the wrong callbacks')")
    where = subprocess.check_output([python, "-c", "import ssl_framework; print(ssl_framework.__file__)"], text=True)
    assert where.startswith(str(packages))
    assert "quickstart" in subprocess.check_output([python.with_name("ssl-framework"), "recipes"], text=True)

    line = "-m ssl_framework fit -c quickstart --trainer.max_epochs 3"  # check_release.sh runs all eight
    line += " --trainer.callbacks.max_samples 2000"  # for the audit
    result = subprocess.run([python, *line.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    metrics = logged(RUN)
    assert metrics["val/probe_top1"] >= 0.80
    assert metrics["after/ridge_top1"] > metrics["before/ridge_top1"] + 0.01
    assert re.search(r"probe=\d\d\.\d%", result.stdout)
    assert re.search(rf"{metrics['before/ridge_top1']:.1%} +{metrics['after/ridge_top1']:.1%}", result.stdout)
    assert re.search(rf"Memorization gap .* {metrics['rrm/memorization_gap_conditioned']:.2%}", result.stdout)
    assert "All is well" in result.stdout
    assert (RUN / "report.html").is_file()
    assert f"Files are in {RUN}" in result.stdout
    assert not re.search("warning|tip:|litmodels|available", result.stdout + result.stderr, re.IGNORECASE)
