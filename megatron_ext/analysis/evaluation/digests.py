"""Identify tasks, models and checkpoints by their content, so that no score is reused after they change."""

import dataclasses
import hashlib
import inspect
import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128

from ...digests import digest_of, sampled_digest
from ...redaction import redacted
from ...versions import version_of
from .settings import Settings

if TYPE_CHECKING:
    from .suite import Suite

METHOD = 1
"""Increase this when a change to dirgeo changes a score. Stored scores are then computed again."""

_WHERE_THE_DATA_IS = ("dataset_path", "dataset_kwargs", "metadata")


def suite_digest(suite: "Suite", settings: Settings) -> str:
    """Digest everything that affects a score, except the model. The suite's prompts must have been built."""
    backend = settings.backend, settings.dtype, redacted(settings.vllm_args)
    groups = [(getattr(part, "aggregate_metric_list", None), part.name) for part in suite.groups]
    digest = xxh3_128(_encoded([METHOD, version_of("lm_eval"), backend, suite.metrics, groups]))
    for task in suite.tasks.values():
        definition = {key: value for key, value in vars(task.config).items() if key not in _WHERE_THE_DATA_IS}
        digest.update(_encoded(definition))
        for request in task.instances:
            digest.update(_encoded([request.args, None if request.idx else request.doc]))
    return digest.hexdigest()


def model_digest(path_or_name: str | Path) -> str:
    """Digest a Hugging Face model's weights, configs and tokenizer. Each file is read completely."""
    from ...hf.model_files import defining_files

    return digest_of([(path.name, _whole_digest(path)) for path in defining_files(path_or_name)])


def checkpoint_digest(folder: Path) -> str:
    """Digest an iteration folder. This is fast at any size, since the shards are only sampled.

    Training changes the weights throughout a shard. The index and the other small files are read completely.
    """
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != ".DS_Store")
    return digest_of(
        [(x.name, sampled_digest(x) if x.suffix == ".distcp" else _whole_digest(x)) for x in files]
    )


def _whole_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _encoded(value: object) -> bytes:
    return json.dumps(value, default=_content, skipkeys=True).encode()


def _content(value: Any) -> object:
    """Convert a value that JSON cannot encode.

    A function is represented by its complete source file, because its result also depends on its helpers.
    """
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.isfunction(value) or inspect.isclass(value):
        try:
            return value.__qualname__, Path(inspect.getfile(value)).read_text(errors="replace")
        except (TypeError, OSError):
            return value.__qualname__
    if dataclasses.is_dataclass(value):
        return vars(value)
    return sorted(map(str, value)) if isinstance(value, set) else str(value)
