"""Define the options of an evaluation, and the paper's choices of tasks and edits."""

from dataclasses import dataclass, field
from typing import Any

from ...errors import DirgeoError
from ...geometry.edit import DROP_DIAGONAL, NONE, RESIDUAL_ATTN, VALUE_EXCLUDE_SELF, VALUE_FULL, Edit
from ...settings.setting import flag_of

# Preset -> harness task -> shots. RULER needs no preset, because the harness has it as a group.
PRESETS = {
    "paper-six": {"arc_easy": 0, "boolq": 0, "hellaswag": 0, "openbookqa": 0, "piqa": 0, "winogrande": 0},
    "paper-seven": dict.fromkeys(("openbookqa", "piqa", "boolq", "rte"), 0)
    | {"winogrande": 5, "hellaswag": 10, "arc_challenge": 25},
}

# The paper reports `acc` for these and `acc_norm` for the rest.
PLAIN_ACCURACY = ("boolq", "winogrande", "rte")

TRANSFORMERS, VLLM = BACKENDS = "transformers", "vllm"
_NOT_FOR_VLLM_ARGS = {"model", "pretrained", "tokenizer", "trust_remote_code", "data_parallel_size"}

RULER_LENGTHS = (4096, 8192, 16384, 32768, 65536, 131072)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `dirgeo eval`, under the same names."""

    device: str = "cpu"
    dtype: str | None = "float32"
    """None keeps each model's stored dtype."""
    batch_size: int = 8
    limit: int | None = None
    num_fewshot: int | None = None
    metric: str | None = None
    answer_cue: str | None = None
    include_path: str | None = None
    ruler_length: int = RULER_LENGTHS[0]
    confirm_run_unsafe_code: bool = False
    backend: str = TRANSFORMERS
    vllm_args: dict[str, Any] | None = field(default=None, repr=False)  # it may hold an access token
    """Arguments of vLLM's engine, such as `tensor_parallel_size`. vLLM ignores `device` and `batch_size`."""

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise DirgeoError(f"Unknown --backend {self.backend!r}. Choose from {', '.join(BACKENDS)}.")
        if self.vllm_args is not None and (self.backend != VLLM or not isinstance(self.vllm_args, dict)):
            raise DirgeoError("--vllm-args takes a JSON object, and needs --backend vllm.")
        if taken := sorted(_NOT_FOR_VLLM_ARGS.intersection(self.vllm_args or ())):
            raise DirgeoError(f"dirgeo eval does not pass {taken[0]} on to vLLM. Take it out of --vllm-args.")
        for name, least in ("batch_size", 1), ("limit", 1), ("num_fewshot", 0):
            if (value := getattr(self, name)) is not None and value < least:
                raise DirgeoError(f"{flag_of(name)} must be {least} or more, not {value}.")


def paper_table(**changes: Any) -> list[Edit]:
    """The rows of the paper's table of frozen models. `changes` are arguments of `Edit`."""
    settings: dict[str, Any] = {"scope": "joint", "layers": "1:"} | changes
    sites = RESIDUAL_ATTN, VALUE_FULL, VALUE_EXCLUDE_SELF, DROP_DIAGONAL
    return [Edit(NONE), *(Edit(site, **settings) for site in sites)]
