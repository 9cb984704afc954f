"""Find out what a path holds, and describe it."""

import json
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from ..checkpoints.run_config import RUN_CONFIG
from ..checkpoints.summary import Summary
from ..errors import DirgeoError, explaining
from ..experiments.folder import Plan
from ..geometry.edit import NONE, Edit
from ..shard_record import ShardRecord
from .runs import describe_checkpoint, describe_run

_INDEX_HEADER = struct.Struct("<9sQBQQ")
"""Megatron's .idx: a magic word, a version, a token's type, and the counts of sequences and documents."""
_TOKEN_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 8, 7: 4, 8: 2}


def describe(path: Path) -> dict[str, Any]:
    """Return the `kind` of thing at `path`, the facts of a `Summary`, and the facts specific to that kind."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    if Path(f"{prefix}.idx").is_file():
        return _token_files([prefix])
    if not path.is_dir():
        raise DirgeoError(f"{path} {'is a file' if path.exists() else 'does not exist'}. {_NAME_ONE}")
    if plan := Plan.read(path):
        return _experiment(path, plan)
    if any((path / name).exists() for name in (RUN_CONFIG, ".metadata", "mp_rank_00", "mp_rank_00_000")):
        return {"kind": "checkpoint", **describe_checkpoint(path).facts()}
    if run := describe_run(path):
        return {"kind": "run", **run}
    if (path / "config.json").is_file():
        return {"kind": "export", **_export(path).facts()}
    if indexes := sorted(path.glob("*.idx")):
        return _token_files([index.with_suffix("") for index in indexes])
    raise DirgeoError(f"{path} holds nothing that dirgeo recognises. {_NAME_ONE}")


_NAME_ONE = "Pass a checkpoint, a run's folder, the --output of an A/B, an export, or token files."


def _experiment(folder: Path, plan: Plan) -> dict[str, Any]:
    names = plan.runs or [path.name for path in sorted(folder.glob("*/"))]
    runs = {
        name: describe_run(folder / name) or {**Summary().facts(), "state": "not started"} for name in names
    }
    tokens = sum(run["tokens"] or 0 for run in runs.values())
    parent = plan.trunk and {"source": plan.trunk, "step": plan.step, "weights_only": not plan.step}
    return {"kind": "A/B", **Summary(tokens=tokens).facts(), "parent": parent, "runs": runs}


def _export(folder: Path) -> Summary:
    """Summarize an export. The edit is read from config.json, since `dirgeo edit` can change it there."""
    path = folder / "config.json"
    with explaining(f"{path} is not a model's config", kinds=(ValueError, LookupError, TypeError)):
        config = json.loads(path.read_bytes())
        model_type, stored = config["model_type"].removeprefix("dirgeo_"), config.get("dirgeo_edit")
    summary = Summary.of_export(folder) or Summary(family=_family_name(model_type))
    return replace(summary, edit=Edit.from_dict(stored) if stored else Edit(NONE))


def _family_name(model_type: str) -> str:
    from ..families import FAMILIES  # it imports torch

    return FAMILIES[model_type].name if model_type in FAMILIES else model_type


def _token_files(prefixes: list[Path]) -> dict[str, Any]:
    tokens = documents = 0
    for prefix in prefixes:
        fault = f"{prefix} is not a complete .idx and .bin pair"
        with (
            explaining(fault, kinds=(OSError, struct.error, KeyError)),
            Path(f"{prefix}.idx").open("rb") as index,
        ):
            magic, _, kind, sequences, boundaries = _INDEX_HEADER.unpack(index.read(_INDEX_HEADER.size))
            if not magic.startswith(b"MMIDIDX"):
                raise DirgeoError(f"{prefix}.idx is not an index of Megatron's token files.")
            size = _bytes_indexed(index, sequences, _TOKEN_BYTES[kind])
            if (found := Path(f"{prefix}.bin").stat().st_size) < size:
                raise DirgeoError(
                    f"{prefix}.bin is truncated: it has {found:,} of {size:,} bytes. Copy it again."
                )
        tokens += size // _TOKEN_BYTES[kind]
        documents += boundaries - 1
    records = {tuple(x.tokenizer_flags) if (x := ShardRecord.read(prefix)) else None for prefix in prefixes}
    flags = records.pop() if len(records) == 1 else None
    counts = {"documents": documents, "shards": len(prefixes), "tokenizer_flags": flags and list(flags)}
    return {"kind": "token files", **Summary(tokens=tokens).facts(), **counts}


def _bytes_indexed(index: BinaryIO, sequences: int, token_bytes: int) -> int:
    """Return where the last sequence ends. An index has a header, the lengths and then the offsets."""
    if not sequences:
        return 0
    index.seek(_INDEX_HEADER.size + 4 * (sequences - 1))
    [length] = struct.unpack("<i", index.read(4))
    index.seek(_INDEX_HEADER.size + 4 * sequences + 8 * (sequences - 1))
    [offset] = struct.unpack("<q", index.read(8))
    return offset + length * token_bytes
