"""The files of a Hugging Face model: which they are, and fetching those that the cache lacks."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ssl_framework import clock
from ssl_framework.backbones.downloads import download_problem
from ssl_framework.errors import InputError, first_line

CONFIG, ADAPTER = "config.json", "adapter_config.json"
PROCESSORS = ("processor_config.json", "preprocessor_config.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Can't read {file}: {first_line(error)}. Download the model again.") from error


def weight_files(folder: Path) -> list[Path]:
    """The files that hold a model's weights. Of a model in several files, this includes those that are missing."""
    for whole in (folder / name for name in _WEIGHTS):
        if whole.is_file():
            return [whole]
        if (index := folder / (whole.name + _INDEX)).is_file():
            return sorted({folder / Path(name).name for name in read_json(index).get("weight_map", {}).values()})
        for shard in folder.glob(f"{whole.stem}-*"):
            if found := re.fullmatch(rf"{whole.stem}-\d{{5}}(-of-(\d{{5}}){whole.suffix})", shard.name):
                return [folder / f"{whole.stem}-{n + 1:05}{found[1]}" for n in range(int(found[2]))]
    return []


def download(name: str) -> Path:
    """The cache's folder for `OWNER/NAME` or `OWNER/NAME@REVISION`, with every file that we read."""
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    try:
        with clock.stopped():
            return _Snapshot(repository, revision or None).fill()
    except InputError:
        raise
    except errors.HFValidationError as error:
        raise InputError(f"hf/{name} isn't of the form hf/OWNER/NAME[@REVISION]. Check its spelling.") from error
    except Exception as error:  # the hub's client raises the types of whichever HTTP library it uses
        arguments = f"'{repository}', " + f"revision='{revision}', " * bool(revision) + "local_dir='FOLDER'"
        local = (
            f"To use a local copy, download it on a machine that can, with `huggingface_hub.snapshot_download("
            f"{arguments})`, and give FOLDER in place of the name."
        )
        raise InputError(f"Can't download hf/{name}: {download_problem(error, repository, local)}") from error


class _Snapshot:
    """One commit of a repository, fetched file by file.

    The cache records a file that the repository lacks, which tells it from one that hasn't been fetched yet. So a full
    cache needs no network, and a partly filled one is completed.
    """

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository, self.revision = repository, revision
        self.info: Any = None  # its commit and files, once the hub has been asked

    def fill(self) -> Path:
        if not (first := self.fetch(CONFIG) or self.fetch(ADAPTER)):
            raise InputError(
                f"hf/{self.repository} has no {CONFIG}, so it isn't a model of transformers or timm. "
                "Download its weights' file, and give that."
            )
        folder = first.parent
        self.revision = folder.name  # the commit, in case the branch moves meanwhile
        is_timm = "architecture" in read_json(first)
        if not is_timm:  # whose config.json has its preprocessing
            any(self.fetch(name) for name in reversed(PROCESSORS))
        if first.name == CONFIG and not weight_files(folder):
            any(self.fetch(name + ending) for name in _WEIGHTS for ending in ("", _INDEX))
        for file in weight_files(folder):
            self.fetch(file.name)
        try:
            for name in [ADAPTER] if is_timm else [ADAPTER, PROCESSORS[0]]:
                self.fetch(name)
        except Exception:
            if self.info is not None:  # few models have these, so a cache that another program filled serves offline
                raise
        if (folder / ADAPTER).is_file() and not any((folder / name).is_file() for name in ADAPTER_WEIGHTS):
            any(self.fetch(name) for name in ADAPTER_WEIGHTS)
        return folder

    def fetch(self, name: str) -> Path | None:
        """A file in the cache, or None if the repository has no such file."""
        from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache

        if found := try_to_load_from_cache(self.repository, name, revision=self.revision):
            return Path(found) if isinstance(found, str) else None
        if self.info is None:  # without a network this fails at once, where a download would keep trying
            self.info = model_info(self.repository, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if any(file.rfilename == name for file in self.info.siblings):
            return Path(hf_hub_download(self.repository, name, revision=self.revision))
        # The cache's own mark for an absent file. The client leaves it only after a request, and not behind a mirror.
        marks = Path(constants.HF_HUB_CACHE, f"models--{self.repository.replace('/', '--')}", ".no_exist")
        with suppress(OSError):
            (marks / self.info.sha).mkdir(parents=True, exist_ok=True)
            (marks / self.info.sha / name).touch()
        return None
