"""Train a tiny model with one of Megatron-Bridge's own recipes, on the stand-in for Transformer Engine."""

import os
import sys
import traceback
from functools import partial
from unittest import mock

import dill

from tests.support.training import VOCABULARY

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 16,
    "initializer_range": 0.15,  # so that attention is far from uniform, and an edit moves the loss
}
FAMILIES = {
    "llama": ("llama.llama3", "llama32_1b_pretrain_config", "LlamaConfig", {}),
    "hybrid": ("llama.llama3", "llama32_1b_pretrain_config", "LlamaConfig", {}),
    "qwen3": ("qwen.qwen3", "qwen3_600m_pretrain_config", "Qwen3Config", {}),
    "qwen3_moe": (
        "qwen.qwen3_moe",
        "qwen3_30b_a3b_pretrain_config",
        "Qwen3MoeConfig",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True},
    ),
}


def import_bridge():
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    import megatron.bridge.recipes
    import megatron.bridge.training.gpt_step
    import megatron.bridge.training.pretrain  # noqa: F401
    import torch
    from megatron.bridge.training import setup

    if not torch.cuda.is_available():
        setup.initialize_megatron = partial(setup.initialize_megatron, allow_no_cuda=True)


def in_a_child(function, *args, **kwargs):
    """Return the result, or the error's text. A child has Bridge imported, and no trace of another's run."""
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            result = function(*args, **kwargs)
        except BaseException:
            result = traceback.format_exc()
        with os.fdopen(write, "wb") as pipe:
            dill.dump(result, pipe)
        sys.stdout.flush()
        os._exit(0)
    os.close(write)
    with os.fdopen(read, "rb") as pipe:
        result = dill.load(pipe)
    os.waitpid(child, 0)
    return result


def write_tokens(prefix):
    import numpy
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", numpy.uint16)
    for document in torch.randint(VOCABULARY, (100, 30), generator=torch.Generator().manual_seed(0)):
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx")
    return prefix


def tiny_bridge(family):
    import transformers
    from megatron.bridge import AutoBridge

    *_, config, sizes = FAMILIES[family]
    architectures = [config.replace("Config", "ForCausalLM")]
    return AutoBridge.from_hf_config(
        getattr(transformers, config)(**SIZES, **sizes, architectures=architectures)
    )


def tiny_recipe(family, kind, tokens, folder, steps=4):
    """`kind` is "config" or "provider". The recipe asks the Hub for its model's sizes, and is given ours."""
    from importlib import import_module

    import torch
    from megatron.bridge import AutoBridge
    from megatron.bridge.training.mixed_precision import MixedPrecisionConfig

    module, name, *_ = FAMILIES[family]
    bridge = tiny_bridge(family)
    with mock.patch.object(AutoBridge, "from_hf_pretrained", lambda *args, **kwargs: bridge):
        recipe = getattr(import_module(f"megatron.bridge.recipes.{module}"), name)()
    if kind == "provider":
        recipe.model = bridge.to_megatron_provider(load_weights=False)
    if family == "hybrid":
        recipe.model = _as_pattern(recipe.model)
    model = recipe.model
    for part in ("tensor", "pipeline", "expert"):
        setattr(model, f"{part}_model_parallel_size", 1)
    model.seq_length = recipe.dataset.seq_length = 16
    model.sequence_parallel = model.bf16 = model.fp16 = False
    model.cross_entropy_loss_fusion = model.moe_permute_fusion = model.moe_router_fusion = False
    model.moe_token_dispatcher_type, model.cuda_graph_impl = "alltoall", "none"
    model.use_te_rng_tracker = recipe.rng.te_rng_tracker = False
    model.params_dtype = torch.float32
    recipe.mixed_precision = MixedPrecisionConfig(fp32=True, params_dtype=torch.float32)
    recipe.tokenizer.tokenizer_type, recipe.tokenizer.vocab_size = "NullTokenizer", VOCABULARY
    recipe.tokenizer.tokenizer_model = None
    data = recipe.dataset
    data.blend, data.split, data.num_workers = ([str(tokens)], None), "100,0,0", 0
    data.path_to_cache, data.persistent_workers, data.pin_memory = str(folder.parent / "cache"), False, False
    recipe.train.train_iters, recipe.train.global_batch_size, recipe.train.micro_batch_size = 4, 4, 4
    recipe.train.exit_interval = steps if steps < 4 else None
    recipe.validation.eval_iters, recipe.scheduler.lr_warmup_iters, recipe.optimizer.lr = 0, 0, 3e-3
    recipe.logger.log_interval, recipe.logger.tensorboard_dir = 1, None
    recipe.checkpoint.save = recipe.checkpoint.load = str(folder)
    recipe.checkpoint.save_interval, recipe.checkpoint.async_save = 2, False
    recipe.dist.distributed_backend = "cuda:nccl,cpu:gloo" if torch.cuda.is_available() else "gloo"
    return recipe


def _as_pattern(gpt):
    from megatron.bridge.models.hybrid.model_config import BridgeHybridModelConfig

    gpt.transformer.num_layers = 4
    return BridgeHybridModelConfig(
        transformer=gpt.transformer,
        hybrid_layer_pattern="*-*-",
        vocab_size=gpt.vocab_size,
        make_vocab_size_divisible_by=gpt.make_vocab_size_divisible_by,
        position_embedding_type="rope",
    )


def pretrain(recipe):
    """Return each step's tokens, labels and loss, as Bridge's own forward step gives them."""
    from megatron.bridge.training import gpt_step
    from megatron.bridge.training.pretrain import pretrain
    from megatron.bridge.training.state import GlobalState

    steps = []

    def forward_step(state: GlobalState, data_iterator, model, return_schedule_plan=False):
        batch = next(data_iterator)
        losses, loss_function = gpt_step.forward_step(state, iter([batch]), model)
        steps.append({"tokens": batch["tokens"], "labels": batch["labels"], "loss": losses.mean().item()})
        return losses, loss_function

    try:
        pretrain(recipe, forward_step)
    except SystemExit as stop:
        assert not stop.code
    return steps
