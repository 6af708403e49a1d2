"""Recipes and overrides are merged as data, typed by the signatures, and refused with a short message."""

from pathlib import Path

import pytest
import yaml
from pytorch_lightning import Callback

import ssl_framework as sf
from ssl_framework.runs.config import Config, as_yaml, parse
from ssl_framework.runs.request import arrange, in_order


class Picky(Callback):
    def __init__(self, count: "int", **unlisted):
        if count < 0:
            raise ValueError("count is negative")
        self.count, self.unlisted = count, unlisted


class Postponed(sf.Method):
    def __init__(self, size: "int" = 2, **kwargs):
        super().__init__(**kwargs)


def request(overrides, *more):
    return arrange(["quickstart", *more], in_order({}, overrides, {}))


def at(value, path):
    for key in path.split("."):
        value = value[int(key) if isinstance(value, list) else key]
    return value


@pytest.fixture
def printed(cli, capsys):
    def run(line):
        with pytest.raises(SystemExit, match="0"):
            cli(line)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("flags", "path", "expected"),
    [
        ("--name 2024", "name", "2024"),
        ("--name 1e-3", "name", "1e-3"),
        ("--name 'a: b'", "name", "a: b"),
        ("--data.source '{a: b}'", "data.source", "{a: b}"),
        ("--data.source MNIST", "data.source", "MNIST"),
        ("--model.lr 1e-3", "model.init_args.lr", 0.001),
        ("--model.init_args.lr 1", "model.init_args.lr", 1.0),
        ("--model.lr null", "model.init_args.lr", None),
        ("--model.views.crop_scale null", "model.init_args.views.crop_scale", None),
        ("--model.views '{blur: 1e-1}' --model.views.flip 0", "model.init_args.views", {"blur": 0.1, "flip": 0}),
        ("--model.views '[{}, {}]' --model.views.flip 0", "model.init_args.views", [{}, {"flip": 0}]),
        ("--model.backbone_args.a.b 010 --model.backbone_args.a.c x", "model.init_args.backbone_args.a.b", 10),
        ("--model.hidden_dims+ 5", "model.init_args.hidden_dims", [256, 5]),
        ("--model SimCLR", "model.init_args.temperature", 0.15),
        ("--model '{dim: 4}'", "model.init_args.temperature", 0.15),
        ("--trainer '{max_steps: 4}'", "trainer.max_epochs", 8),
        ("--trainer.callbacks+ KNNMonitor --trainer.callbacks.k 20", "trainer.callbacks.4.init_args.k", 20),
        ("--trainer.callbacks null --trainer.callbacks+ KNNMonitor", "trainer.callbacks.0.init_args.k", 200),
        ("-c knn --trainer.callbacks.k 5 --trainer.callbacks [KNNMonitor]", "trainer.callbacks.0.init_args.k", 200),
        ("-c wandb --trainer.logger.project 2024", "trainer.logger.0.init_args.project", "2024"),
        ("--trainer.logger false", "trainer.logger", False),
        ("-c fsdp --trainer.strategy ddp", "trainer.strategy", "ddp"),
        ("--trainer.profiler SimpleProfiler --trainer.profiler.filename a", "trainer.profiler.init_args.filename", "a"),
    ],
)
def test_a_flag_becomes_a_value_of_its_options_type(printed, flags, path, expected):
    found = at(yaml.safe_load(printed(f"fit -c quickstart {flags} --print_config")), path)
    assert (found, type(found)) == (expected, type(expected))


def test_python_values_mean_what_flags_do_and_are_left_unchanged():
    arguments = {"widths": (8, 16), "rate": "1e-3"}
    values = {"name": 2024, "data.label_column": 3, "model.backbone_args": arguments, "model.backbone_args.depth": 2}
    texts = ["name=2024", "data.label_column=3", "model.backbone_args={widths: [8, 16], rate: 0.001, depth: 2}"]
    assert parse(request(values | {"trainer.precision": 32})) == parse(request([*texts, "trainer.precision=32"]))
    assert arguments == {"widths": (8, 16), "rate": "1e-3"}


def test_an_edit_keeps_the_preset_that_a_recipe_names():
    Path("mine.yaml").write_text("model: {init_args: {views: overhead}}")
    views = parse(request(["model.views.flip=0"], "mine.yaml")).model.init_args.views
    assert views == {"preset": "overhead", "flip": 0}


def test_a_section_or_a_method_may_come_from_a_file():
    Path("trainer.yaml").write_text("max_epochs: 3")
    Path("model.yaml").write_text("class_path: BYOL\ninit_args: {lr: 1e-3}")
    settings = parse(request(["trainer=trainer.yaml", "model=model.yaml"]))
    assert (settings.trainer.max_epochs, settings.model.init_args.lr) == (3, 0.001)
    assert settings.model.class_path == "ssl_framework.BYOL"


@pytest.mark.parametrize("recipe", ["quickstart", "adapt/folder", "r2d2/atari"])
def test_a_printed_config_is_a_recipe_with_the_same_settings(recipe):
    Path("mine.yaml").write_text(text := as_yaml(parse(arrange([recipe, "wandb", "fsdp"], []))))
    assert as_yaml(parse(arrange(["mine.yaml"], []))) == text


def test_a_callback_is_built_with_its_typed_and_its_unlisted_arguments():
    edits = ["trainer.callbacks=Picky", "trainer.callbacks.count=2", "trainer.callbacks.dict_kwargs.more=3"]
    callback = Config(request(edits)).trainer.callbacks
    assert (callback.count, callback.unlisted) == (2, {"more": 3})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model Postponed --model.size x", "model.size must be a whole number, but is x."),
        ("--model.dim 1.5", "model.dim must be a whole number, but is 1.5."),
        ("--model.hidden_dims [a]", "model.hidden_dims must be a list of whole numbers, but is [a]."),
        ("--data.batch_size null", "data.batch_size must be a whole number, but is null."),
        ("--trainer.logger 5", "trainer.logger must be a Logger or a list or true or false, but is 5."),
        (f"--model.views.blur {'[' * 2000}{']' * 2000}", "nested over 30 levels"),
        ("--model torch.nn.Linear", "torch.nn.Linear is no subclass of Trainable."),
        ("--model [SimCLR]", "model takes one class"),
        ("--model null", "No method was chosen"),
        ("--trainer.logger.project mine", "First choose one with --trainer.logger NAME."),
        ("--trainer.callbacks+ Picky", "Picky has options without a default. Set --trainer.callbacks.count."),
        ("--trainer.callbacks+ Picky --trainer.callbacks.count -1", "Can't build Picky: count is negative."),
        ("--data photos", "such as --data.source."),
        ("--verbose", "Unknown option '--verbose'."),
        ("--model.help Relic", "Did you mean 'ReLIC'"),
        ("--model.help", "as in --model.help SimCLR."),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_setting_is_named_with_its_fix(refusal, flags, expected):
    assert expected in refusal(f"fit -c quickstart {flags}")


def test_two_classes_of_one_name_are_told_apart_by_their_paths():
    twins = [type("Twin", (Callback,), {"__module__": module}) for module in ("first", "second")]
    with pytest.raises(sf.InputError, match=r"first\.Twin, second\.Twin"):
        request([f"trainer.callbacks={twins[0].__name__}"])


def test_the_help_of_a_class_lists_its_own_and_its_inherited_flags(printed):
    assert {"--model.queue_size", "--model.backbone", "--model.lr"} <= set(printed("fit --model.help MoCo").split())
    assert "--trainer.callbacks.k" in printed("fit --trainer.callbacks.help KNNMonitor").split()
