"""Reads back what the W&B client wrote: protobuf records in a LevelDB log."""

import json
import struct
from collections import defaultdict
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER, FULL, LAST = 32768, 7, 1, 4


def records(path):
    content, position, pieces = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(content):
        if (room := BLOCK - position % BLOCK) < HEADER:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pieces += content[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (FULL, LAST):
            yield Record.FromString(pieces)
            pieces = b""


def offline_runs(root):
    """Each offline part under `root`, oldest first."""
    return [_read(path) for path in sorted(root.rglob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime)]


def _read(path):
    part = SimpleNamespace(files=path.parent / "files", config={}, curves=defaultdict(dict), artifacts=[])
    for record in records(path):
        if record.HasField("run"):
            part.id, part.name, part.project = record.run.run_id, record.run.display_name, record.run.project
            part.resumes = record.run.resume
        if record.HasField("artifact"):
            part.artifacts.append(record.artifact)
        if record.HasField("exit"):
            part.exit_code = record.exit.exit_code
        part.config |= _values(record.config.update)
        row = _values(record.history.item)
        for name, value in row.items():
            part.curves[name][row["trainer/global_step"]] = value
    return part


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
