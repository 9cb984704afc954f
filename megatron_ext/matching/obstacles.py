"""Define the error for a model that no family computes, and spell its settings as flags."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import DirgeoError
from ..settings.setting import flag_of


class NotExportableError(DirgeoError):
    """`obstacle` says the same as the message, in terms of flags and on one line."""

    def __init__(self, message: str, obstacle: str = "") -> None:
        super().__init__(message)
        self.obstacle = obstacle


def as_flag(name: str, value: Any) -> str:
    """Spell a setting as a flag, or as the lack of one."""
    flag = flag_of(name)
    if value is None or isinstance(value, bool):
        return flag if value else f"no {flag}"
    return f"{flag} {' '.join(map(str, value)) if isinstance(value, list | tuple) else value}"


def listed(flags: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(flags))


def fsdp_obstacle(arguments: Mapping[str, Any]) -> str | None:
    """Say why the checkpoints of a run under Megatron-FSDP cannot be read, if they cannot."""
    flags = {
        "--num-experts": arguments.get("num_experts"),
        "--experimental-attention-variant": arguments.get("experimental_attention_variant"),
        "--transformer-impl local": arguments.get("transformer_impl") == "local",
        "--pipeline-model-parallel-size": arguments.get("pipeline_model_parallel_size", 1) > 1,
    }
    if arguments.get("use_megatron_fsdp") and (used := [flag for flag, value in flags.items() if value]):
        return f"dirgeo cannot read what --use-megatron-fsdp saves with {' and '.join(used)}"
    return None
