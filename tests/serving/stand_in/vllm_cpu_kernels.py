"""Stand in, in plain torch, for the CPU kernels that vLLM's CUDA wheel lacks. vLLM loads this as a plugin.

The scheduler, the paged cache, the routers, the model runner and the compiler stay vLLM's own. Attention
takes sinks only as FlashAttention does: as version 3, or as the one in STAND_IN_FLASH_ATTENTION. With
0 there, it takes any, as vLLM's Triton kernel does.
"""

import os

import torch


def flash_attention_version(impl=None):
    return int(os.environ.get("STAND_IN_FLASH_ATTENTION", "3")) or None


def install():
    from vllm import _cpu_ops
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    CPUAttentionBackendImpl.vllm_flash_attn_version = property(flash_attention_version)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for name in ("gelu_new", "gelu_and_mul", "gelu_tanh_and_mul"):  # looked up, and never called
        setattr(torch.ops._C, name, None)
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **unused: None
    _cpu_ops.cpu_attn_reshape_and_cache = store
    _cpu_ops.cpu_attention_with_kv_cache = paged_attention
    _cpu_ops.cpu_prepack_moe_weight = lambda weight, isa: weight.data
    _cpu_ops.cpu_fused_moe = experts
    _cpu_ops.mla_decode_kvcache_cpu = latent_decode


def store(key, value, key_cache, value_cache, slots, *unused, **also_unused):
    """A cache is `[blocks, groups, tokens, dim]`. Padding has a negative slot."""
    kept = slots >= 0
    size = key_cache.size(2)
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache.transpose(1, 2)[slots[kept] // size, slots[kept] % size] = rows[: len(slots)][kept]


def paged_attention(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options
):
    assert options["causal"] and options["alibi_slopes"] is None
    size, window, sinks = key_cache.size(2), options["sliding_window"], options["s_aux"]
    version = None if sinks is None else flash_attention_version()
    if version and (version == 2 or sinks.dtype != torch.bfloat16 or len(sinks) > 64):
        raise RuntimeError(f"FlashAttention cannot take {len(sinks)} sinks in {sinks.dtype}")
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[request : request + 2].tolist())
        places = torch.arange(length)
        age = places[length - len(query[rows]) :, None] - places
        visible = (age >= 0) & (age < (window if window > 0 else length))
        needed = visible.any(0)  # the blocks behind a window have been freed
        where = block_table[request, places[needed] // size].long(), places[needed] % size
        key, value = (cache.transpose(1, 2)[where].double() for cache in (key_cache, value_cache))
        grouped = query[rows].double().unflatten(1, (key.size(1), -1))
        logits = options["scale"] * torch.einsum("tgrd,sgd->grts", grouped, key)
        if cap := options["softcap"]:
            logits = cap * (logits / cap).tanh()
        logits = logits.where(visible[:, needed], -torch.inf)
        sink = torch.full((query.size(1),), -torch.inf) if sinks is None else sinks
        column = sink.double().view(*logits.shape[:2], 1, 1).expand(*logits.shape[:3], 1)
        weights = torch.cat([logits, column], -1).softmax(-1)[..., :-1]
        output[rows] = torch.einsum("grts,sgd->tgrd", weights, value).flatten(1, 2)


def latent_decode(out, query, cache, scale, block_table, lengths):
    for request, length in enumerate(lengths.tolist()):
        latents = cache[block_table[request].long()].flatten(0, 1)[:length]
        out[request] = (scale * query[request] @ latents.T).softmax(-1) @ latents[:, : out.size(-1)]


def experts(out, hidden, gate_up, down, gate_up_bias, down_bias, weights, chosen, activation, *unused):
    assert activation == "silu" and gate_up_bias is None and down_bias is None
    gate, up = torch.einsum("th,tkih->tki", hidden, gate_up[chosen.long()]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * weights[..., None].to(hidden.dtype)
    out.copy_(torch.einsum("tki,tkhi->th", inner, down[chosen.long()]))
