"""The README and the manual are the public interface, so their examples, names and links are tested as printed."""

import inspect
import pkgutil
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from markdown.extensions.toc import slugify

import ssl_framework as sf
from ssl_framework.cli import COMMANDS, main
from tests.helpers import TEACHER, data, fit, trainer, write_folder
from tests.scenes import write_parts, write_prices, write_scenes

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CONTRIBUTING.md", "callbacks/README.md"]
PAGES += sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
WRITE_A_METHOD = "docs/how-to/write-a-method.md"

# Small stand-ins for whatever an example would download or spend minutes on.
BRIEFLY = {"data.batch_size": 8, "data.num_workers": 0, "trainer.max_steps": 1}
OFFLINE = {"model.teacher": TEACHER, "model.teacher_size": 28, "model.backbone": "small_cnn"}
STAND_INS = {
    "-c quickstart": "-c quickstart --data.source sample",
    "fashion-mnist-sample": "sample",
    "hf/facebook/dinov2-small": TEACHER,
    "--minutes 10": shlex.join(f"--{name}={value}" for name, value in OFFLINE.items()),
    "batch_size=128": "batch_size=8",
    "Trainer(": "Trainer(limit_val_batches=1, ",
}


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return [code for found, code in FENCE.findall(text(page)) if found == language]


def inline_code(page):
    return re.findall(r"`([^`]+)`", FENCE.sub("", text(page)))


def shell_lines(page):
    return [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]


def code_lines():
    return [line for page in PAGES for line in (*shell_lines(page), *inline_code(page))]


def commands(lines):
    """The arguments of each line that calls our program, directly or under a launcher."""
    calls = (re.search(r"(?:\bssl-framework|-m ssl_framework) ([^>]+)", line) for line in lines)
    return [shlex.split(call[1], comments=True) for call in calls if call]


def with_stand_ins(example):
    for printed, stand_in in STAND_INS.items():
        example = example.replace(printed, stand_in)
    return example


def run_python(page):
    """Runs a page's Python blocks in order, and returns the names that they define."""
    names = {}
    for example in blocks(page, "python"):
        exec(compile(with_stand_ins(example), page, "exec"), names)
    return names


def run_commands(page, cli, image_size):
    flags = shlex.join(f"--{name}={value}" for name, value in (BRIEFLY | {"model.image_size": image_size}).items())
    for words in commands(shell_lines(page)):
        if words[0] == "learn":
            words = [word if word != "10" else "1" for word in words] + ["--encoder", TEACHER]
        cli(with_stand_ins(f"{shlex.join(words)} {flags * (words[0] == 'fit')}"))


def missing(*files):
    return [file for file in files if not Path(file).is_file()]


@pytest.fixture
def examples(monkeypatch):
    """Writes the folders that the examples name, and shortens `sf.pretrain` to one step and `sf.learn` to a few."""

    def briefly(*args, overrides=(), minutes=None, pretrain=sf.pretrain, **kwargs):
        small = {} if "method" in kwargs else {"model.image_size": 32} | (OFFLINE if minutes else {})
        return pretrain(*args, overrides=dict(overrides) | small | BRIEFLY, **kwargs)

    monkeypatch.setattr("ssl_framework.evaluation.heads.segmenter.steps_for", lambda images: 5)
    monkeypatch.setattr("ssl_framework.evaluation.heads.detector.BANK", 500)
    monkeypatch.setattr("ssl_framework.evaluation.learning.looks._LARGEST", 40)  # one size above the stand-in's
    write_folder(Path("my_photos"), 20, classes="a", enlarge=True)
    write_folder(Path("my_labelled_photos"), 12, classes="ab")
    write_folder(Path("sample/train"), 12, classes="ab")
    write_folder(Path("sample/test"), 6, classes="ab", split="val")  # the bundled sample's names for its splits

    def run(page):
        with monkeypatch.context() as patch:
            patch.setattr(sf, "pretrain", briefly)
            return run_python(page)

    return run


@pytest.mark.slow
def test_the_readmes_commands(examples, cli):
    run_commands("README.md", cli, image_size=32)
    assert sf.Run("runs/mine/version_0").verdict.images == 24
    assert missing("scores/evaluation.json", "audit/report.html", "ranking/comparison.html") == []
    assert missing("diagnosis/diagnosis.html", "features.npz", "encoder/model.safetensors") == []
    assert missing("model/learning.html", "labels.csv", "exported/model.onnx") == []


@pytest.mark.slow
def test_the_readmes_python(examples):
    names = examples("README.md")
    assert names["run"].encoder.dim == names["features"].shape[1]
    assert missing("encoder/model.safetensors") == []


@pytest.mark.slow
def test_the_tutorial(examples, cli, plots, capsys):
    run_commands("docs/tutorial.md", cli, image_size=28)
    examples("docs/tutorial.md")
    assert "[4, 512]" in capsys.readouterr().out
    files = [name for name in inline_code("docs/tutorial.md") if re.fullmatch(r"[\w/]+\.[a-z]+", name)]
    assert len(files) > 5
    assert missing(*(name if "/" in name else f"runs/first/version_0/{name}" for name in files)) == []


def test_the_methods_in_the_manual_train(examples):
    names = examples(WRITE_A_METHOD)
    method = names["MyBYOL"](backbone="my_net", image_size=16, lr=0.03)
    (before,) = trainer().validate(method, data(), verbose=False)
    after = fit(method, names["MeanNorm"](), max_epochs=2).callback_metrics
    assert after["val/loss"] < 0.75 * before["val/loss"]
    assert after["val/loss"].item() == pytest.approx(after["val/a_to_b"].item() + after["val/b_to_a"].item())
    assert after["val/mean_norm"] > 0
    assert [view.solarize for view in method.views] == [0, 0.2]
    masked = names["MyMasked"](image_size=16, backbone_args={"patch_size": 4, "depth": 1}, lr=0.03)
    (before,) = trainer().validate(masked, data(), verbose=False)
    assert fit(masked, max_epochs=2).callback_metrics["val/loss"] < 0.75 * before["val/loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if blocks(page, "python") and page not in ("README.md", "docs/tutorial.md", WRITE_A_METHOD)
    ],
)
def test_every_other_python_example_runs(page, examples):
    writers = {
        "segment": (write_scenes, "roads"),
        "anomalies": (write_parts, "parts"),
        "regress": (write_prices, "houses"),
    }
    for write, folder in filter(None, [writers.get(Path(page).stem)]):
        write(folder)
    examples(page)


def test_no_example_hides_from_these_tests():
    for page in PAGES:
        assert {language for language, _ in FENCE.findall(text(page))} <= {"python", "sh", "text", "csv"}, page
        untested = FENCE.sub(lambda fence: "" if fence[1] in ("python", "sh") else fence[2], text(page))
        code = r"^ *(?:```|~~~|>>>|import [\w.]+(?: as \w+)?$|from \S+ import |(?:\w+ = )?sf\.|ssl-framework (?:{}) )"
        assert re.findall(code.format("|".join(COMMANDS)), untested, re.MULTILINE) == [], page


class Parsed(Exception):
    """A command has accepted its flags and called its function, with the arguments that this holds."""


def stopping(function):
    def stop(**arguments):
        inspect.signature(function).bind(**arguments)
        raise Parsed(arguments)

    return stop


def is_accepted(words):
    """Whether the real program takes a command line. `--print_config` checks a run's settings without running it."""
    trains = words[0] in ("fit", "validate") and not any(word.endswith((".help", "--print_config")) for word in words)
    try:
        main([*words, "--print_config"] if trains else words)
    except SystemExit as exit_:
        return exit_.code == 0
    except Parsed as parsed:  # `rrm --recipe` passes a recipe and its edits on, unread
        recipes = [f"--config={recipe}" for recipe in parsed.args[0].get("recipe", ())]
        return not recipes or is_accepted(["fit", *recipes, *parsed.args[0].get("overrides", ())])
    return True


@pytest.mark.slow
def test_every_command_line_is_accepted(examples, cli, tiny_fit, monkeypatch):
    cli(f"{tiny_fit} --name mine --trainer.max_steps 1")
    for name in (
        "xrays.csv",
        "attributes.txt",
        "diagnosis/cleaned.csv",
        "photos.npz",
        "shoe.jpg",
        "houses.csv",
        "parts",
        "roads",
    ):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    # Another test defines a MyBYOL, and --model refuses a name that two classes have.
    Path("my_methods.py").write_text(blocks(WRITE_A_METHOD, "python")[0].replace("MyBYOL", "ImportedBYOL"))
    monkeypatch.syspath_prepend(Path.cwd())
    functions = "learn", "evaluate", "compare", "predict", "robustness", "diagnose", "audit", "embed", "export"
    for name in (*functions, "search"):
        monkeypatch.setattr(sf, name, stopping(getattr(sf, name)))
    lines = {tuple(words) for words in commands(line.replace("MyBYOL", "ImportedBYOL") for line in code_lines())}
    assert {words[0] for words in lines} == COMMANDS.keys()
    assert not is_accepted(["evaluate", "--encodr", "runs/mine/version_0"])
    assert not is_accepted(["rrm", "--recipe", "finetune/folder", "--model.lable_share", "0.1"])
    assert [shlex.join(words) for words in sorted(lines) if not is_accepted(words)] == []


def test_every_flag_in_the_prose_exists(capsys):
    requests = [[command, "--help"] for command in COMMANDS]
    requests += [["fit", "--model.help", method] for method in ("Distillation", "Jigsaw", "R2D2")]
    for words in requests:
        with pytest.raises(SystemExit):
            main(words)
    flag = r"--[a-z_]+(?:\.[a-z_]+|(?![\w.]))"
    known = {*re.findall(flag, capsys.readouterr().out), "--requeue", "--signal"}  # the last two are SLURM's
    pages = [page for page in PAGES if page != "docs/results.md"]  # it names the benchmarks' flags
    named = {name for page in pages for code in inline_code(page) if code[0] == "-" for name in re.findall(flag, code)}
    assert {"--data.labelled", "--sweep_eta"} <= named <= known


def test_every_make_target_and_recipe_that_a_page_names_exists(cli):
    lines = code_lines()
    targets = {line.split()[1] for line in lines if line.startswith("make ")}
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
    named = {name for line in lines for name in re.findall(r"(?:^|\s)-c ([a-z][\w/-]+)", line)}
    named |= {line for line in lines if re.fullmatch(r"[a-z0-9]+/(folder|frames|cifar10.*|imagenet.*|.*-cpu)", line)}
    assert {"quickstart", "test"} <= targets
    assert {"quickstart", "r2d2/atari", "distill/cifar10-cpu"} <= named <= set(cli("recipes").split())


def test_the_quickstart_installs_no_extras():
    plan = subprocess.check_output(["make", "--dry-run", "--always-make", "quickstart"], cwd=ROOT, text=True)
    assert re.findall(r"pip install (.*)", plan) == ["--editable ."]


def test_every_dotted_name_resolves():
    pattern = r"(?<![\w/])(?:ssl_framework|sf)((?:\.\w+)+)"
    names = {name for page in PAGES for name in re.findall(pattern, text(page))}
    assert {".pretrain", ".evaluation.evaluate_features"} <= names
    for name in sorted(names):
        pkgutil.resolve_name(f"ssl_framework{name}")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {slugify(title, "-") for title in titles}


def is_broken(link, folder):
    name, _, anchor = link.partition("#")
    return not (folder / name).exists() or bool(anchor and anchor not in anchors(folder / name))


def test_links_from_outside_the_manual_lead_somewhere():
    """`mkdocs build --strict` checks only the links within docs/."""
    pages = [*ROOT.glob("*.md"), *ROOT.glob("callbacks/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    links = [
        (page, page.parent, page.name + link if link.startswith("#") else link)
        for page in pages
        for link in re.findall(r"\]\((?!https?:)([\w./#-]+)\)", text(page))
    ]
    folders = ("ssl_framework", "benchmarks", "configs", "callbacks", "examples", "scripts", "notebooks")
    suffixes = (".py", ".yaml", ".toml", ".sh", ".ipynb")
    sources = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in suffixes]
    mentioned = r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?"
    mentions = [(file, ROOT, link) for file in sources for link in re.findall(mentioned, text(file))]
    assert links
    assert mentions
    assert [f"{file}: {link}" for file, folder, link in (*links, *mentions) if is_broken(link, folder)] == []
