"""Define Megatron GPT, a transformers model that computes what Megatron-Core's GPT model does.

A run is exported as this model when no family of transformers computes it. It has no built-in edit, and is
edited like a stock family. A saved model holds a copy of this file and of the files that it imports.
"""

# ruff: noqa: E402

from transformers.utils.versions import require_version

# First, because under an older release the imports below would fail without naming the cause.
require_version(
    "transformers>=5.27", "This model's code needs a newer transformers: pip install 'transformers>=5.27'"
)

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, Cache, DynamicCache, GenerationMixin, PreTrainedModel, initialization
from transformers.masking_utils import (
    create_causal_mask,
    create_recurrent_attention_mask,
    create_sliding_window_causal_mask,
)
from transformers.modeling_layers import (
    GenericForSequenceClassification,
    GenericForTokenClassification,
    GradientCheckpointingLayer,
)
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.nemotron.modeling_nemotron import NemotronRotaryEmbedding
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from ...errors import DirgeoError
from .configuration_megatron_gpt import AUTO_MAP, MegatronGPTConfig
from .megatron_gpt_attention import (
    MegatronGPTAttention,
    MegatronGPTDeltaNet,
    MegatronGPTLatentAttention,
    has_plain_softmax,
    norm_of,
)
from .megatron_gpt_mlp import (
    ROUTER_STATE,
    MegatronGPTExperts,
    MegatronGPTMixture,
    MegatronGPTMLP,
    MegatronGPTRouter,
)

_DELTA_NET = "linear_attention"  # as in edit_points.py, which an unedited model does not carry
_MASKS: dict[str, Any] = {
    "full_attention": create_causal_mask,
    "sliding_attention": create_sliding_window_causal_mask,
    _DELTA_NET: create_recurrent_attention_mask,
}
_takes_past_key_values = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


class MegatronGPTLayer(GradientCheckpointingLayer):
    def __init__(self, config: MegatronGPTConfig, index: int) -> None:
        super().__init__()
        attention = MegatronGPTLatentAttention if config.kv_lora_rank else MegatronGPTAttention
        self.input_layernorm = norm_of(config, config.hidden_size)
        self.has_delta_net = (config.layer_types or ())[index] == _DELTA_NET
        if self.has_delta_net:
            self.linear_attn = MegatronGPTDeltaNet(config, index)
        else:
            self.self_attn = attention(config, index)
        self.post_attention_layernorm = norm_of(config, config.hidden_size)
        has_experts = index in (config.moe_layers or ())
        self.mlp = (
            MegatronGPTMixture(config) if has_experts else MegatronGPTMLP(config, config.intermediate_size)
        )
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, hidden_states: Tensor, cache: Cache | None = None, **kwargs: Any) -> Tensor:
        if self.has_delta_net:
            del kwargs["position_embeddings"]
            update = self.linear_attn(self.input_layernorm(hidden_states), cache=cache, **kwargs)
        else:
            update, _ = self.self_attn(self.input_layernorm(hidden_states), cache=cache, **kwargs)
        hidden_states = hidden_states + self.dropout(update)
        return hidden_states + self.dropout(self.mlp(self.post_attention_layernorm(hidden_states)))


class MegatronGPTPreTrainedModel(PreTrainedModel):
    config_class = MegatronGPTConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _can_compile_fullgraph = True
    _no_split_modules = ["MegatronGPTLayer"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ROUTER_STATE
    _can_record_outputs = {  # noqa: RUF012
        "hidden_states": MegatronGPTLayer,
        "attentions": [MegatronGPTAttention, MegatronGPTLatentAttention],
    }

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, (MegatronGPTRouter, MegatronGPTExperts)):
            for parameter in module.parameters(recurse=False):
                initialization.normal_(parameter, std=self.config.initializer_range)
        elif isinstance(module, MegatronGPTDeltaNet):  # as in Megatron
            initialization.ones_(module.dt_bias)
            initialization.copy_(module.A_log, torch.empty_like(module.A_log).uniform_(1, 16).log())
            initialization.constant_(module.norm.weight, 1 - module.norm.offset)

    def get_correct_attn_implementation(self, requested: str | None, *args: Any, **kwargs: Any) -> str:
        default = None if has_plain_softmax(self.config) else "eager"
        return super().get_correct_attn_implementation(requested or default, *args, **kwargs)

    @classmethod
    def is_custom_code(cls) -> bool:
        # For custom code transformers skips parts of `_init_weights`, which also fill unsaved buffers.
        return False

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True  # transformers would look for its decorator in this file alone


class MegatronGPTModel(MegatronGPTPreTrainedModel):
    def __init__(self, config: MegatronGPTConfig) -> None:
        super().__init__(config)
        width, longest = config.hidden_size, config.max_position_embeddings
        self.embed_tokens = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.embed_positions = nn.Embedding(longest, width) if config.learned_positions else None
        self.dropout = nn.Dropout(config.hidden_dropout)
        self.layers = nn.ModuleList(MegatronGPTLayer(config, i) for i in range(config.num_hidden_layers))
        self.norm = norm_of(config, width)
        self.rotary_emb = NemotronRotaryEmbedding(config)  # which can rotate a part of each head
        self.post_init()

    @_takes_past_key_values
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise DirgeoError("Pass exactly one of input_ids and inputs_embeds.")
        stream = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if use_cache and cache is None:
            cache = DynamicCache(config=config)
        # In a pipeline, the layers of other stages are identities, and their part of the cache stays empty.
        here = [index for index, layer in enumerate(self.layers) if not isinstance(layer, nn.Identity)]
        first_of = {config.layer_types[index]: index for index in reversed(here)}
        if position_ids is None:
            attending = [index for kind, index in first_of.items() if kind != _DELTA_NET]
            seen = 0 if cache is None else cache.get_seq_length(*attending[:1])
            position_ids = torch.arange(stream.size(1), device=stream.device)[None] + seen
        masks: Any = attention_mask
        if not isinstance(masks, dict):  # `generate` makes them ahead of the pass for a static cache
            given = {"attention_mask": attention_mask, "cache": cache, "position_ids": position_ids}
            masks = {
                kind: _MASKS[kind](config=config, inputs_embeds=stream, layer_idx=index, **given)
                for kind, index in first_of.items()
            }
        if 0 in here:  # a later stage gets hidden states as `inputs_embeds`
            if self.embed_positions is not None:
                stream = stream + self.embed_positions(position_ids)
            stream = self.dropout(stream * config.embedding_multiplier)
        rotation = self.rotary_emb(stream, position_ids.float() / (config.position_interpolation_factor or 1))
        for layer, kind in zip(self.layers, config.layer_types, strict=True):
            stream = layer(
                stream,
                attention_mask=masks.get(kind),
                position_embeddings=rotation,
                position_ids=position_ids,
                cache=cache,
                **kwargs,
            )
        return BaseModelOutputWithPast(last_hidden_state=self.norm(stream), cache=cache)


class MegatronGPTForCausalLM(MegatronGPTPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012
    _tp_plan = {"lm_head": "colwise_gather_output"}  # noqa: RUF012
    _pp_plan = {"lm_head": (["hidden_states"], ["logits"])}  # noqa: RUF012

    def __init__(self, config: MegatronGPTConfig) -> None:
        super().__init__(config)
        self.model = MegatronGPTModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @_takes_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )
        logits = self.lm_head(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep))
        if self.config.logit_scale != 1:
            logits = logits * self.config.logit_scale
        loss = (
            None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        )
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )


class MegatronGPTForSequenceClassification(GenericForSequenceClassification, MegatronGPTPreTrainedModel):
    pass


class MegatronGPTForTokenClassification(GenericForTokenClassification, MegatronGPTPreTrainedModel):
    pass


AutoModel.register(MegatronGPTConfig, MegatronGPTModel, exist_ok=True)  # both classifiers need this
CLASSES = {auto: globals()[path.partition(".")[2]] for auto, path in AUTO_MAP.items()}
"""The model's classes, by the auto class that loads each."""
