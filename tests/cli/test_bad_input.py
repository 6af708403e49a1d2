from pathlib import Path

import pytest
import yaml

CONFIG = "# Caf\N{LATIN SMALL LETTER E WITH ACUTE}\nmodel:\n  lr: 1e-3\ndata:\n  batch_size: 9\n"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("fti", "Did you mean 'fit'"),
        ("fit", "Give a recipe"),
        ("fit quickstart", "A recipe goes after -c"),
        ("fit -c", "needs a value"),
        ("fit -c relic/cifar10-cp", "Did you mean 'relic/cifar10-cpu'"),
        ("fit -c jigsaw/folder", "That method has jigsaw/cifar10-cpu."),
        ("fit -c relic/folder", "Add --data.source FOLDER"),
        ("recipes quikstart", "Did you mean 'quickstart'"),
        ("validate --name new --ckpt_path last", "no checkpoint in runs/new"),
        ("validate --ckpt_path nowhere.ckpt", "no checkpoint nowhere.ckpt"),
    ],
)
def test_bad_commands(refusal, command, expected):
    assert expected in refusal(command)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model.backbone resnet5", "Unknown backbone 'resnet5'. Did you mean 'resnet50'"),
        ("--model.backbone resnet_18", "Did you mean 'resnet18'"),
        ("--model.backbone convnext_tiny", "Did you mean 'timm/convnext_tiny'"),
        ("--model.alpah 1", "ReLIC has no option 'alpah'. Did you mean 'alpha'"),
        ("--model.temperature -1", "temperature must be a positive number, but is -1.0"),
        ("--model.temperature warm", "model.temperature must be a number, but is warm"),
        ("--model.views.blurr 0", "Did you mean 'blur'"),
        ("--model Relic", "Did you mean 'ReLIC'"),
        ("--model elsewhere.Mine", "--import MODULE"),
        ("--import nowhere", "Can't import nowhere"),
        ("--data.batchsize 8", "Did you mean '--data.batch_size'"),
        ("--data.batch 8", "Unknown option '--data.batch'"),
        ("--data.batch_size 9000", "larger than the 8,000 training images"),
        ("--data.batch_size 0", "batch_size must be a positive number"),
        ("--data.batch_size", "expected one argument"),
        ("--data.source nowhere", "no folder or file 'nowhere'"),
        ("--data.source empty", "no images in"),
        ("--lr 0.1", "Did you mean '--model.lr'"),
        ("--trainer.max_epoch 1", "Did you mean '--trainer.max_epochs'"),
        ("--trainer.precision 17", "'bf16-mixed'"),
        ("--trainer.strategy dpp", "invalid strategy name"),
        ("--trainer.accumulate_grad_batches 0", "must be a positive number"),
        ("--trainer.default_root_dir file/runs", "Not a directory"),
        ("--trainer.callbacks+ OnlineProb", "Did you mean 'OnlineProbe'"),
        ("-c knn --trainer.callbacks.k 0", "k must be a positive number"),
        ("-c knn --trainer.callbacks.max_sample 5", "Did you mean 'max_samples'"),
        ("--ckpt_path last", "needs --name"),
        ("--name ../up", "a folder inside --trainer.default_root_dir"),
        ("--trainer.sync_batchnorm false", "--model.sync_batchnorm false"),
        ("--seed_everything -1", "seed_everything must be a number from 0"),
    ],
)
def test_bad_flags_leave_nothing_behind(refusal, flags, expected):
    Path("empty").mkdir()
    Path("file").touch()
    assert expected in refusal(f"fit -c quickstart {flags}")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "holds no settings"),
        (b"data:\n\tbatch_size: 3\n", "line 2 isn't valid YAML"),
        (b"data:\n  batch_size: 3\nmodel: {}\ndata:\n  seed: 1\n", "line 4 sets 'data' again"),
        (b"trainer: {max_epoch: 3}", "Did you mean 'trainer.max_epochs'"),
        (b"trainr: {max_epochs: 3}", "Did you mean 'trainer.max_epochs'"),
        (b"data:\n  source: caf\xe9", "line 2 isn't UTF-8"),
        (b"ckpt_path: last", "on the command line"),
        (b"#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_config_files(refusal, content, expected):
    Path("mine.yaml").write_bytes(content)
    assert expected in refusal("fit -c quickstart -c mine.yaml")


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("1e-3", "'0.001'").replace("9", '"9"').encode(),
        CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.replace("  ", "\N{NO-BREAK SPACE}" * 2).encode(),
    ],
    ids=["plain", "bom", "utf-16", "quoted numbers", "crlf", "no-break spaces"],
)
def test_a_config_reads_the_same_however_it_was_saved(cli, capsys, content):
    Path("mine.yaml").write_bytes(content)
    with pytest.raises(SystemExit, match="0"):
        cli("fit -c quickstart -c mine.yaml --print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["model"]["init_args"]["lr"], config["data"]["batch_size"]) == (0.001, 9)
