"""The hub's own client, against a local server that answers as the hub does."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download, hf_api, hf_hub_download, hf_hub_url

from ssl_framework import InputError, load_encoder
from tests.helpers import assert_identical, photos
from tests.hub_models import tiny_model

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
PROCESSOR = {"size": {"shortest_edge": 20}, "crop_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class Hub(BaseHTTPRequestHandler):
    """Serves the folders hub/OWNER/NAME/BRANCH. The owner `gated` gives no files."""

    def do_GET(self):
        self.server.requests.append(self.path)
        owner, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        revision = rest[1] if rest else "main"
        branch = next((branch for branch, commit in COMMITS.items() if commit == revision), revision)
        folder = Path("hub", owner, name, branch)
        if not folder.is_dir():
            return self.answer(404, b"", X_Error_Code="RevisionNotFound" if folder.parent.is_dir() else "RepoNotFound")
        if self.path.startswith("/api"):
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            about = {"id": f"{owner}/{name}", "sha": COMMITS[branch], "siblings": files}
            return self.answer(200, json.dumps(about).encode())
        if owner == "gated":
            return self.answer(403, b"", X_Error_Code="GatedRepo")
        content = (folder / rest[2]).read_bytes()
        return self.answer(200, content, ETag=hashlib.sha1(content).hexdigest(), X_Repo_Commit=COMMITS[branch])

    do_HEAD = do_GET

    def answer(self, status, content, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, address = [], f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").resolve()))
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # in older clients
        assert hf_hub_url("a/b", "c").startswith(address)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def unreachable():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def publish(place, kind="dinov2", **options):
    tiny_model(kind).save_pretrained(folder := Path("hub", place), **options)
    (folder / "preprocessor_config.json").write_text(
        json.dumps(PROCESSOR | {"image_processor_type": "BitImageProcessor"})
    )
    return folder


def features(source):
    return load_encoder(source)(photos(2, 16, 16) / 255)


def test_a_sharded_model_arrives_whole_and_then_needs_no_network(hub):
    folder = publish("a/b/main", "deit", max_shard_size="10KB")
    assert_identical(features("hf/a/b"), features(folder))
    (snapshot,) = Path("cache").glob("*/snapshots/*")
    assert {file.name for file in snapshot.iterdir()} == {file.name for file in folder.iterdir()}
    hub.requests.clear()
    features("hf/a/b")
    assert not hub.requests
    next(snapshot.glob("model-00002-*")).unlink()
    with pytest.raises(InputError, match="lacks model-00002-of-"):
        features(snapshot)
    assert_identical(features("hf/a/b"), features(folder))


def test_a_cache_without_the_processor_is_completed_or_else_refused(hub, unreachable, monkeypatch):
    publish("a/b/main")
    for name in ("config.json", "model.safetensors"):  # as AutoModel leaves it
        hf_hub_download("a/b", name)
    with monkeypatch.context() as offline:
        offline.setattr(hf_api.api, "endpoint", unreachable)
        with pytest.raises(InputError, match="can't be reached"):
            load_encoder("hf/a/b")
    assert load_encoder("hf/a/b").image_size == 16
    shutil.rmtree("cache/models--a--b/.no_exist")  # as another program leaves it
    monkeypatch.setattr(hf_api.api, "endpoint", unreachable)
    assert load_encoder("hf/a/b").image_size == 16


def test_a_revision_is_a_branch_or_a_commit(hub):
    first, second = publish("a/b/main"), publish("a/b/v2")
    for name, folder in {"hf/a/b@v2": second, "hf/a/b": first, f"hf/a/b@{COMMITS['v2']}": second}.items():
        assert_identical(features(name), features(folder))


@pytest.mark.needs("peft")
def test_an_adapter_brings_the_revision_of_its_base(hub):
    import peft

    publish("a/b/main")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    base = publish("a/b/v2")
    peft.get_peft_model(tiny_model("dinov2"), config).save_pretrained(base)
    shutil.copytree(base, alone := Path("hub/a/lora/main"), ignore=shutil.ignore_patterns("[cmp]*"))
    settings = json.loads((file := alone / "adapter_config.json").read_text())
    file.write_text(json.dumps(settings | {"base_model_name_or_path": "a/b", "revision": "v2"}))
    for name in ("hf/a/lora", "hf/a/b@v2"):
        assert_identical(features(name), features(base))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gated/b", r"is gated\. Request access at https://huggingface\.co/gated/b\. .*hf auth login"),
        ("gated/b@v9", "no such revision"),
        ("a/typo", "doesn't exist, or is private"),
        ("a/b/c", "isn't of the form"),
    ],
)
def test_a_refusal_names_its_own_cause(hub, name, advice):
    publish("gated/b/main")
    with pytest.raises(InputError, match=advice) as refusal:
        load_encoder(f"hf/{name}")
    assert "local copy" not in str(refusal.value)


def test_timms_refusals_do_too(hub):
    with pytest.raises(InputError, match=r"timm/test_vit\.r160_in1k: it doesn't exist, or is private"):
        load_encoder("timm/test_vit.r160_in1k")
