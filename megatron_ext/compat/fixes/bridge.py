"""Add the edit's hooks to Megatron-Bridge. This applies only in a process that has imported Bridge."""

import inspect
from collections.abc import Callable
from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.models.hybrid.hybrid_model import HybridModel

from ..patching import require_version, wrap

BRIDGE_VERSION = "0.8"
_EXPORTS = (
    *("save_hf_pretrained", "save_hf_pretrained_modelopt", "save_hf_weights"),
    *("export_hf_weights", "export_hf_weights_modelopt", "export_hf_weights_quant"),
)
_SPEC_ARGUMENTS = {GPTModel: "transformer_layer_spec", HybridModel: "hybrid_stack_spec"}


def change_each_decoder_spec(change: Callable[[Any, Any], Any]) -> None:
    """Build each language model from `change(spec, config)`.

    Upstream: Bridge's families choose their specs in many ways, and some ignore the config's field for it.
    """
    for model, name in _SPEC_ARGUMENTS.items():
        _change_argument(model, name, change)


def _change_argument(model: type, name: str, change: Callable[[Any, Any], Any]) -> None:
    @wrap(model, "__init__")
    def build(original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        if call.arguments.get(name) is not None:
            call.arguments[name] = change(call.arguments[name], call.arguments["config"])
        original(*call.args, **call.kwargs)


def hook_into_bridge_checkpoints(
    extra_state: Callable[[list[Any]], dict[str, Any]],
    before_resume: Callable[[list[Any], Any], None],
    after_load: Callable[[list[Any], str], None],
    before_export: Callable[[list[Any]], None],
) -> None:
    """Save `extra_state(chunks)` in each checkpoint, and install the other three callbacks.

    `before_resume` is given the chunks and the recipe's `checkpoint` section, before the training loop loads.
    `after_load` is given a model that was built from a checkpoint's own config, and that checkpoint's folder.
    `before_export` is given the chunks of a model that is about to be written for Hugging Face.

    Upstream: Bridge has no callback for any of these.
    """
    require_version("megatron.bridge", BRIDGE_VERSION)
    from megatron.bridge import AutoBridge
    from megatron.bridge.training import checkpointing, model_load_save

    @wrap(checkpointing, "generate_state_dict")
    def generate(original: Any, config: Any, model: list[Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return original(config, model, *args, **kwargs) | extra_state(model)

    @wrap(checkpointing, "load_checkpoint")
    def resume(original: Any, state: Any, model: list[Any], *args: Any, **kwargs: Any) -> Any:
        before_resume(model, state.cfg.checkpoint)
        return original(state, model, *args, **kwargs)

    @wrap(model_load_save, "build_and_load_model")
    def load(original: Any, checkpoint_path: str, *args: Any, **kwargs: Any) -> Any:
        if isinstance(loaded := original(checkpoint_path, *args, **kwargs), list):  # or it is a state dict
            after_load(loaded, checkpoint_path)
        return loaded

    def export(original: Any, self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        before_export(model if isinstance(model, list) else [model])
        return original(self, model, *args, **kwargs)

    for name in _EXPORTS:
        wrap(AutoBridge, name)(export)
