"""Tiny checkpoints from the real training script, and what the conversion tests do with them."""

import json
import pickle
import zlib
from argparse import Namespace

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.metadata import MetadataIndex

from megatron_ext.checkpoints.metadata import is_placeholder, saved_arguments
from megatron_ext.convert import Verifier, export_checkpoint
from megatron_ext.hf import load_model
from tests.support.ranks import on_ranks

LAST = "iter_0000002"
TOKENS = torch.randint(96, (2, 16), generator=torch.Generator().manual_seed(1)).tolist()

# Each overrides the tiny model of tests.support.training. Between them they have the traps of the trade.
_RMS = "--normalization RMSNorm --swiglu --ffn-hidden-size 40 --hidden-size 24 --num-attention-heads 6"
_QWEN3 = f"{_RMS} --kv-channels 8 --disable-bias-linear --qk-layernorm"
PLAIN = f"{_RMS} --disable-bias-linear"
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 12"
SIGMOID = (
    "--num-experts 8 --moe-ffn-hidden-size 12 --moe-router-score-function sigmoid --moe-router-topk 4 "
    "--moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-enable-expert-bias "
    "--moe-layer-freq [0,1] --moe-router-bias-update-rate 0.05 --moe-router-topk-scaling-factor 2.5 "
    "--moe-shared-expert-intermediate-size 24"
)
LATENT = (
    f"{PLAIN} --multi-latent-attention --num-query-groups 6 --qk-layernorm --kv-lora-rank 8 --qk-head-dim 4 "
    "--qk-pos-emb-head-dim 8 --v-head-dim 6 --no-rope-fusion"
)
YARN = "--rotary-scaling-factor 4 --mscale 1.5 --rotary-base 50"
_DELTA_NET_SIZES = (
    "--linear-key-head-dim 8 --linear-value-head-dim 6 --linear-num-key-heads 2 --linear-num-value-heads 4 "
    "--linear-conv-kernel-dim 3"
)
DELTA_NET = f"{_DELTA_NET_SIZES} --experimental-attention-variant gdn --linear-attention-freq 2"
PATTERN = f"{_DELTA_NET_SIZES} --swiglu --hybrid-layer-pattern"
_QWEN3_5 = f"{_QWEN3} {DELTA_NET} --attention-output-gate --rotary-percent 0.5"
FAMILIES = {
    "gpt2": "--position-embedding-type learned_absolute --num-query-groups 4 --norm-epsilon 1e-2",
    "gpt_neox": "--num-query-groups 4 --rotary-percent 0.5 --no-bias-gelu-fusion --rotary-base 500 "
    "--untie-embeddings-and-output-weights",
    "llama": f"{_RMS} --kv-channels 16 --rotary-base 500000 --use-rope-scaling --rope-scaling-factor 32 "
    "--norm-epsilon 1e-2",
    "mistral": f"{_RMS} --disable-bias-linear --window-size 5,0 --rotary-seq-len-interpolation-factor 2",
    "qwen2": f"{_RMS} --disable-bias-linear --add-qkv-bias --window-size 3,0 --window-attn-skip-freq 2 "
    "--untie-embeddings-and-output-weights",
    "qwen3": _QWEN3,
    "qwen3_moe": f"{_QWEN3} {EXPERTS}",
    "mixtral": f"{PLAIN} {EXPERTS} --window-size 5,0",
    "qwen2_moe": f"{PLAIN} {EXPERTS} --add-qkv-bias --moe-router-pre-softmax --moe-layer-freq [1,0] "
    "--moe-shared-expert-intermediate-size 20 --moe-shared-expert-gate",
    "deepseek_v3": f"{LATENT} --q-lora-rank 12 {SIGMOID} {YARN} --original-max-position-embeddings 8 "
    "--mscale-all-dim 0.7 --norm-epsilon 1e-2",
    "glm4_moe": f"{_QWEN3} --add-qkv-bias --rotary-percent 0.5 {SIGMOID}",
    "arcee": "--normalization RMSNorm --squared-relu --no-bias-gelu-fusion --position-embedding-type yarn "
    f"{YARN} --yarn-original-max-position-embeddings 8 --yarn-beta-fast 2 --yarn-beta-slow 0.1 "
    "--no-yarn-correction-range-round-to-int",
    "nemotron": "--apply-layernorm-1p --squared-relu --no-bias-gelu-fusion --rotary-percent 0.5 "
    "--disable-bias-linear",
    "smollm3": f"{PLAIN} --no-rope-freq 2 --window-size 4,0 --window-attn-skip-freq [0,1]",
    "gpt_oss": f"{_RMS.replace('--swiglu', '--quick-geglu')} --no-bias-gelu-fusion {EXPERTS} --kv-channels 8 "
    "--glu-linear-offset 1 --activation-func-clamp-value 0.7 --softmax-type learnable --window-size 3,0 "
    f"--window-attn-skip-freq 2 --position-embedding-type yarn {YARN} "
    "--no-yarn-correction-range-round-to-int",
    "deepseek_v2": f"{LATENT} --q-lora-rank 12 {EXPERTS} --num-experts 8 --moe-router-pre-softmax "
    "--moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk 3 --moe-layer-freq [0,1] "
    "--moe-router-topk-scaling-factor 2.5 --moe-shared-expert-intermediate-size 24 --norm-epsilon 1e-6 "
    f"{YARN} --original-max-position-embeddings 8 --mscale-all-dim 0.7",
    "megatron_gpt": f"{EXPERTS} --moe-layer-freq [0,1] --disable-bias-linear --add-qkv-bias --qk-l2-norm "
    "--attention-output-gate --softmax-type learnable --use-mup --mup-base-hidden-size 16 "
    "--mup-embedding-mult 2 --apply-layernorm-1p --rotary-interleaved --rotary-percent 0.5 "
    "--moe-router-score-function sqrtsoftplus --moe-router-enable-expert-bias "
    "--moe-router-bias-update-rate 0.05 --activation-func-tanh-clamp-scale 1.5",
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": f"{_QWEN3_5} {EXPERTS} --apply-layernorm-1p --moe-shared-expert-intermediate-size 20 "
    "--moe-shared-expert-gate",
}
COMMON = "--num-layers 2 --vocab-size 257 --null-tokenizer-eod-id 7 --train-iters 1 --global-batch-size 4"
# What a launch needs beside the flags that an import prints.
IMPORTED_RUN = (
    "--seq-length 16 --micro-batch-size 2 --global-batch-size 2 --train-iters 1 --lr 0 --eval-iters 0 "
    "--eval-interval 9 --log-interval 1 --num-workers 0 --split 90,10,0 --moe-router-bias-update-rate 0"
)


class ForkedVerifier(Verifier):
    """Forks from the tests' server, which has already imported Megatron."""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def run_megatron(self, request):
        def run():
            from megatron_ext.compat import prepare_megatron

            prepare_megatron()
            from megatron_ext.convert.verify.megatron_side import save_outputs

            save_outputs(**request)

        on_ranks(run)


def export(checkpoint, out, **options):
    return export_checkpoint(checkpoint, out, **{"verify": ForkedVerifier(), **options})


def randomise_vectors():
    """Biases start at 0 and norm weights at 1, where a swapped or dropped one would not show."""
    from megatron.training.models.gpt import GPTModelBuilder

    build = GPTModelBuilder.build_model

    def build_randomised(*args, **kwargs):
        model = build(*args, **kwargs)
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                group = model.pg_collection
                shard = group.tp.rank() if getattr(parameter, "tensor_model_parallel", False) else 0
                generator = torch.Generator().manual_seed(
                    zlib.crc32(f"{name} {shard} {group.pp.rank()}".encode())
                )
                parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
        return model

    GPTModelBuilder.build_model = build_randomised


def logits_in_training(context):
    """From the very model that is being trained. With one pipeline stage only."""
    ids = torch.tensor(TOKENS)
    with torch.no_grad():
        model = context.model[0].eval()
        return model(ids, torch.arange(16).expand_as(ids), None, runtime_gather_output=True).tolist()


def has_biased_experts(*flags):
    words = " ".join(map(str, flags))
    return "--num-experts" in words and "--disable-bias-linear" not in words


def save_checkpoint(train, folder, *flags, **options):
    if has_biased_experts(*flags) and options.get("ranks", 1) == 1 and not options.get("te"):
        # The local backend trains those only on several ranks.
        flags, options = (*flags, "--expert-model-parallel-size 2"), {**options, "ranks": 2}
    common = COMMON
    if any("HuggingFaceTokenizer" in str(flag) for flag in flags):  # the tokens are not that tokenizer's
        common = COMMON.replace("--null-tokenizer-eod-id 7", "--dirgeo-change tokenizer")
    flags = (common, "--dirgeo-site none", *flags, "--save-interval 1 --save", folder)
    return train(*flags, **{"before": randomise_vectors, **options})


def distance(folder, logits):
    """Between a Hugging Face model's logits and Megatron's, which go on into the padding."""
    with torch.no_grad():
        own = load_model(folder, torch.float32)(torch.tensor(TOKENS)).logits
    return (own - torch.tensor(logits)[..., : own.size(-1)]).abs().max().item()


def change_arguments(folder, drop=(), **changes):
    """Rewrite an iteration as an older release saved it: its arguments in common.pt, and no run config."""
    kept = {name: value for name, value in vars(saved_arguments(folder)).items() if not is_placeholder(value)}
    arguments = Namespace(**{name: value for name, value in (kept | changes).items() if name not in drop})
    torch.save({"args": arguments}, folder / "common.pt")
    (folder / "run_config.yaml").unlink(missing_ok=True)


def rename_keys(folder, old, new):
    index = pickle.loads((folder / ".metadata").read_bytes())
    assert any(old in key for key in index.state_dict_metadata)
    index.state_dict_metadata = {key.replace(old, new): v for key, v in index.state_dict_metadata.items()}
    index.storage_data = {
        MetadataIndex(k.fqn.replace(old, new), k.offset): v for k, v in index.storage_data.items()
    }
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def weights_in(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.dtype == second[name].dtype and torch.equal(tensor, second[name]), name


def config_of(folder):
    return json.loads((folder / "config.json").read_text())
