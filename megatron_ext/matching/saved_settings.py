"""Merge a run's arguments with its model config, and refuse the settings that an export would lose."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..redaction import redacted
from ..settings.retired import RETIRED
from ..settings.table import ROWS, SETTINGS
from .obstacles import NotExportableError, as_flag, listed
from .patterns import as_gpt

# Field of Megatron's model config -> the argument that it comes from.
ARGUMENT_OF = {
    "num_moe_experts": "num_experts",
    "seq_length": "max_position_embeddings",
    "vocab_size": "padded_vocab_size",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
_OWN_SPEC = "megatron_ext.training.model.edited_block_spec"
_OWN_PREFIXES = ("dirgeo_", "deepspeed")


@dataclass(frozen=True)
class SavedSettings:
    """What a checkpoint holds of a run's settings, or will hold."""

    arguments: Mapping[str, Any]
    model_config: Mapping[str, Any]
    """The `model` section of run_config.yaml, which shows what a script changed after reading its flags."""

    def merged(self) -> dict[str, Any]:
        """Return the settings by the arguments' names. The model config overrides the arguments."""
        settings = dict(self.arguments)
        if not settings.get("group_query_attention"):
            settings["num_query_groups"] = None
        untied = settings.get("untie_embeddings_and_output_weights")
        settings["share_embeddings_and_output_weights"] = not untied
        settings["gated_linear_unit"] = bool(settings.get("swiglu") or settings.get("quick_geglu"))
        settings["bias_activation_fusion"] = settings.get("bias_gelu_fusion")
        settings |= {ARGUMENT_OF.get(name, name): value for name, value in self._config_fields().items()}
        spec: Any = settings.get("transformer_layer_spec")
        if settings.get("spec") or (target_of(spec) == _OWN_SPEC and spec.get("base") is None):
            settings["transformer_layer_spec"] = None  # it says no more than `spec` does
        return as_gpt(settings)

    def check(self, ignored: Collection[str]) -> list[str]:
        """Refuse every setting that the export would lose. Return notes on the `ignored` ones."""
        settings, known = self.merged(), {*SETTINGS, *RETIRED}
        unknown_fields = [name for name in self._config_fields() if name not in known and settings[name]]
        rows = (*ROWS, *RETIRED.values())
        lost = [setting.name for setting in rows if not setting.exportable and setting.is_on(settings)]
        if settings.get("num_experts") and _saves_experts_scrambled(settings):
            lost.append("moe_mlp_glu_interleave_size")
        # A fork's own argument may change the model, and verification with stock Megatron would miss it too.
        unknown_fields += sorted(
            name
            for name, value in self.arguments.items()
            if value and not (name in known or name in unknown_fields or name.startswith(_OWN_PREFIXES))
        )
        faults = (lost, "no Hugging Face family has"), (unknown_fields, "dirgeo does not know")
        refused = [name for names, _ in faults for name in names if name not in ignored]
        for names, fault in faults:
            if values := {name: target_of(settings[name]) for name in names if name not in ignored}:
                values = redacted(values)
                raise NotExportableError(
                    f"The model was trained with {listed(f'{name} = {x}' for name, x in values.items())}, "
                    f"which {fault}.\n"
                    "If those settings do not affect the model's logits, pass --ignore-setting "
                    f"{shlex.join(refused)}.",
                    f"{fault} {listed(map(as_flag, values, values.values()))}",
                )
        return [f"Exported as if {name} were not set." for name in (*lost, *unknown_fields)]

    def _config_fields(self) -> dict[str, Any]:
        return {**self.model_config, **(self.model_config.get("transformer") or {})}


def target_of(value: Any) -> Any:
    """Return the import path of a function or an object, which run_config.yaml writes as a mapping."""
    return value.get("_target_", value) if isinstance(value, Mapping) else value


def _saves_experts_scrambled(settings: Mapping[str, Any]) -> bool:
    """Return whether saving de-interleaved experts that were not interleaved. Only grouped experts are."""
    grouped = settings.get("moe_grouped_gemm") and settings.get("transformer_impl") != "local"
    return bool(settings.get("moe_mlp_glu_interleave_size") and not grouped)
