"""Which attention problems cuDNN takes. These are the rules that training can meet, of a longer list."""

from dataclasses import dataclass

import torch

from tests.support.on_te import gpu

from .enums import RELEASE, TORCH_DTYPES, NVTE_Fused_Attn_Backend, word
from .memory import SIXTEEN_BITS

__all__ = ["get_cudnn_version", "get_fused_attn_backend"]


def get_cudnn_version():
    return 92100


@dataclass
class Problem:
    dtype: torch.dtype | None
    layout: str
    bias: str
    mask: str
    dropout: float
    heads: int
    kv_heads: int
    longest_query: int
    longest_key: int
    qk_dim: int
    v_dim: int
    window: tuple[int, int]

    def objection(self):
        """Why cuDNN has no kernel for it, or an empty string."""
        widest = 256 if gpu.capability() == gpu.HOPPER else 128
        latent = (self.qk_dim, self.v_dim) == (192, 128) and gpu.capability() >= gpu.HOPPER
        wide_and_unequal = min(self.qk_dim, self.v_dim) >= 128 and self.qk_dim != self.v_dim
        windowed = self.window[0] != -1 or self.window[1] > 0
        aligned_at_the_end = "bottom_right" in self.mask
        objections = {
            "it needs fp16 or bf16": self.dtype not in SIXTEEN_BITS,
            "head sizes must be multiples of 8": self.qk_dim % 8 or self.v_dim % 8,
            f"head sizes must be at most {widest}": max(self.qk_dim, self.v_dim) > widest and not latent,
            "wide heads must be of one size, or 192 and 128": wide_and_unequal and not latent,
            "query heads must be a multiple of key heads": self.heads % self.kv_heads,
            "packed sequences need a padding mask": self.layout[0] == "t" and "padding" not in self.mask,
            "packed sequences need Hopper": self.layout[0] == "t"
            and gpu.capability() < gpu.HOPPER
            and RELEASE < (2, 21),
            "a window allows no dropout": windowed and self.dropout,
            "a bottom-right mask allows no dropout": aligned_at_the_end and self.dropout,
            "there are more queries than keys": (windowed or aligned_at_the_end)
            and self.longest_query > self.longest_key,
            "the stand-in has no attention bias": self.bias != "no_bias",
        }
        return next((reason for reason, applies in objections.items() if applies), "")


def get_fused_attn_backend(*arguments):
    """From TE 2.21 it takes one object, and also returns a reason."""
    problem = _from_object(*arguments) if RELEASE >= (2, 21) else _from_list(*arguments)
    objection = problem.objection()
    backend = NVTE_Fused_Attn_Backend["NVTE_No_Backend" if objection else "NVTE_F16_arbitrary_seqlen"]
    return (backend, objection) if RELEASE >= (2, 21) else backend


def _from_list(
    is_training, q_dtype, kv_dtype, layout, bias, mask, softmax, dropout, heads, kv_heads, longest_query,
    longest_key, qk_dim, v_dim, left, right, return_max_logit, cuda_graph, deterministic,
):  # fmt: skip
    dtype = TORCH_DTYPES.get(q_dtype) if q_dtype == kv_dtype else None
    sizes = heads, kv_heads, longest_query, longest_key, qk_dim, v_dim
    return Problem(dtype, word(layout), word(bias), word(mask), dropout, *sizes, (left, right))


def _from_object(p):
    kinds = map(word, (p.qkv_layout, p.bias_type, p.attn_mask_type))
    sizes = p.num_attn_heads, p.num_gqa_groups, p.max_seqlen_q, p.max_seqlen_kv, p.head_dim_qk, p.head_dim_v
    window = p.window_size_left, p.window_size_right
    return Problem(TORCH_DTYPES.get(p.qkv_dtype), *kinds, p.dropout, *sizes, window)
