"""Give an edited model type the default targets that PEFT has for its stock one."""

import sys

# For a family that PEFT does not list: queries and values. The last two are latent attention's.
_LORA_TARGETS = ["q_proj", "v_proj", "q_b_proj", "kv_b_proj"]


def share_peft_defaults(stock: str, edited: str) -> None:
    """Add the edited type to PEFT's tables, if PEFT has been imported."""
    for name, table in getattr(sys.modules.get("peft.utils.constants"), "__dict__", {}).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_") and stock in table:
            table.setdefault(edited, table[stock])
        elif name == "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING":
            table.setdefault(edited, _LORA_TARGETS)
