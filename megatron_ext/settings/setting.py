"""Define the columns of the table of Megatron's settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Any

from ..geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP, VALUE_EXCLUDE_SELF, VALUE_FULL

OFF = (None, False)  # 0 equals False, and so counts too
VALUE, EXCLUDE_SELF = (VALUE_FULL, VALUE_EXCLUDE_SELF), (VALUE_EXCLUDE_SELF,)
RESIDUAL = (RESIDUAL_ATTN, RESIDUAL_MLP)
LATENT_BETAS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
"""A field of latent attention that has no Megatron flag -> the argument that supplies its value."""
_FLAG_NAMES = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "wide_residual_num_streams": "wide_residual",
}


def flag_of(name: str) -> str:
    """Spell the flag that sets an argument."""
    return "--" + (_FLAG_NAMES | LATENT_BETAS).get(name, name).strip("_").replace("_", "-")


def is_among(name: str, patterns: str) -> bool:
    """Return whether a setting's name is in a list of names. In the list, `*` works as in a shell."""
    return any(fnmatchcase(name, each) if "*" in each else name == each for each in patterns.split())


def latent_betas(arguments: Mapping[str, Any]) -> dict[str, float]:
    """Return the arguments to add, so that --yarn-beta-fast and --yarn-beta-slow reach latent attention."""
    given = {name: arguments.get(argument) for name, argument in LATENT_BETAS.items()}
    return {name: x for name, x in given.items() if x is not None and arguments.get("multi_latent_attention")}


class Effect(Enum):
    """What a setting changes."""

    SHAPE = auto()
    """The model's tensors. Loading a checkpoint notices such a change."""
    FUNCTION = auto()
    """What the model computes from the same tensors. Loading a checkpoint does not notice."""
    TRAINING = auto()
    """What the model learns: its data, its loss, its optimizer and its schedule."""
    EXECUTION = auto()
    """How a run is computed: layout, precision, kernels, memory, and the parts that only training uses."""
    BOOKKEEPING = auto()
    """Where a run writes, what it logs and how it restarts. No result depends on it."""


@dataclass(frozen=True)
class Conflict:
    """Why the edit at some sites cannot run under a setting."""

    sites: tuple[str, ...]
    reason: str
    remedy: str = "Turn it off"
    shown: str = "{flag}"
    """How a message shows the setting. `{name}`, `{flag}` and `{value}` are filled in."""
    when: Callable[[Any], object] | None = None
    """Decides from the `TransformerConfig` if the conflict applies. By default: if the setting is on."""


@dataclass(frozen=True)
class Setting:
    """One of Megatron's arguments, or a field of its model config."""

    name: str
    effect: Effect
    off: tuple[Any, ...] = OFF
    """The values at which it does nothing."""
    needs: str | None = None
    """It does nothing unless this other setting is on."""
    unless: tuple[str, ...] = ()
    """It does not change the function if one of these is on."""
    exportable: bool = True
    """False if no model family supports this setting, not even the fallback family."""
    ignored: bool = False
    """True if the pinned Megatron accepts it and never reads it."""
    conflicts: tuple[Conflict, ...] = ()
    zero_stages: tuple[int, ...] = (1, 2, 3)
    """The stages of DeepSpeed's ZeRO under which it can be on."""
    zero_key: str | None = None
    """The equivalent key in DeepSpeed's JSON."""

    def is_on(self, settings: Mapping[str, Any]) -> bool:
        if (self.needs and not settings.get(self.needs)) or any(map(settings.get, self.unless)):
            return False
        value = settings.get(self.name)
        return any(item not in self.off for item in (value if isinstance(value, list) else [value]))

    def label(self, conflict: Conflict, value: object = "") -> str:
        return conflict.shown.format(name=self.name, flag=flag_of(self.name), value=value).strip()
