"""SmolLM3: Llama in which any layers can have a window, or no rotary positions."""

from .common.config_rules import ATTENTION_BIAS, WINDOW_BY_LAYER, ConfigRule
from .llama import like_llama

# In spite of its name, the config's list has 1 for a layer that does rotate.
_NO_ROPE = ConfigRule(
    lambda model: {"no_rope_layers": [int(i not in model.no_rope_layers) for i in range(model.num_layers)]},
    lambda config: {
        "no_rope_layers": tuple(i for i in range(config.num_hidden_layers) if not config.no_rope_layers[i])
    },
)

FAMILY = like_llama(
    "SmolLM3",
    "smollm3",
    *(ATTENTION_BIAS, WINDOW_BY_LAYER, _NO_ROPE),
    keys={"mlp_bias": "mlp_bias"},
)
