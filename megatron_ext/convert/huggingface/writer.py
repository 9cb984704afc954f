"""Stream tensors into sharded safetensors. The library's own writer holds a whole shard in memory."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

SHARD_BYTES = 5 * 10**9
_CODES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def write_safetensors(
    folder: Path, plan: Mapping[str, Tensor], tensors: Iterator[tuple[str, Tensor]]
) -> None:
    """Write `tensors`, for which the meta tensors of `plan` give each file its header.

    A name may come several times, each time with the next slice along the planned tensor's first axis.
    """
    split = split_state_dict_into_shards_factory(
        dict(plan),
        get_storage_size=lambda planned: planned.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    positions, ends = {}, {}
    for file_name, names in split.filename_to_tensors.items():
        end = (folder / file_name).write_bytes(_header({name: plan[name] for name in names}))
        for name in names:
            positions[name], ends[name] = end, (end := end + plan[name].nbytes)
    for name, tensor in tensors:
        assert tensor.dtype == plan[name].dtype and tensor.shape in (plan[name].shape, plan[name].shape[1:])
        with (folder / split.tensor_to_filename[name]).open("r+b") as stream:
            stream.seek(positions[name])
            positions[name] += stream.write(tensor.contiguous().view(torch.uint8).numpy().data)
        del tensor  # before the next one is read
    assert positions == ends
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _header(shard: Mapping[str, Tensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, planned in shard.items():
        span = [end, end := end + planned.nbytes]
        entries[name] = {"dtype": _CODES[planned.dtype], "shape": planned.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the data is aligned
    return len(text).to_bytes(8, "little") + text
