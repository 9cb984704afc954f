"""The binary's enumerations. TE asserts that some have exactly the members that its Python knows."""

from enum import IntEnum
from importlib.metadata import version

import torch

__all__ = [
    "CommOverlapType",
    "DType",
    "FP8BwdTensors",
    "FP8FwdTensors",
    "NVTERoutingMapFormat",
    "NVTE_Bias_Type",
    "NVTE_Fused_Attn_Backend",
    "NVTE_Mask_Type",
    "NVTE_QKV_Format",
    "NVTE_QKV_Layout",
    "NVTE_Softmax_Type",
]

RELEASE = tuple(int(part) for part in version("transformer_engine").split(".")[:2])
if RELEASE >= (2, 21):
    __all__ += ["NVTEQBHistogramMode", "NVTEScalingMode"]


def _numbered(title, members, prefix="NVTE_"):
    return IntEnum(title, [prefix + name for name in members.split()], start=0)


_dtypes = {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6}
_dtypes |= {"kFloat8E4M3": 7, "kFloat8E5M2": 8, "kFloat4E2M1": 10}
if RELEASE >= (2, 21):
    _dtypes |= {"kFloat8E8M0": 9, "kFloat8UE5M3": 11}
DType = IntEnum("DType", _dtypes)
TORCH_DTYPES = {DType.kFloat32: torch.float32, DType.kFloat16: torch.float16, DType.kBFloat16: torch.bfloat16}

_backends = {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
if RELEASE < (2, 16):
    _backends["NVTE_F16_max512_seqlen"] = 0
NVTE_Fused_Attn_Backend = IntEnum("NVTE_Fused_Attn_Backend", _backends)

NVTE_Bias_Type = _numbered("NVTE_Bias_Type", "NO_BIAS PRE_SCALE_BIAS POST_SCALE_BIAS ALIBI")
NVTE_Mask_Type = _numbered(
    "NVTE_Mask_Type",
    """NO_MASK PADDING_MASK CAUSAL_MASK PADDING_CAUSAL_MASK CAUSAL_BOTTOM_RIGHT_MASK
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK""",
)
NVTE_Softmax_Type = _numbered("NVTE_Softmax_Type", "VANILLA_SOFTMAX OFF_BY_ONE_SOFTMAX LEARNABLE_SOFTMAX")
NVTE_QKV_Format = _numbered(
    "NVTE_QKV_Format", "SBHD BSHD THD BSHD_2SBHD SBHD_2BSHD THD_2BSHD THD_2SBHD BHSD QKV_Format_NOT_SET"
)
NVTE_QKV_Layout = _numbered(
    "NVTE_QKV_Layout",
    """SB3HD SBH3D SBHD_SB2HD SBHD_SBH2D SBHD_SBHD_SBHD BS3HD BSH3D BSHD_BS2HD BSHD_BSH2D BSHD_BSHD_BSHD
    T3HD TH3D THD_T2HD THD_TH2D THD_THD_THD SBHD_BSHD_BSHD BSHD_SBHD_SBHD THD_BSHD_BSHD THD_SBHD_SBHD
    Paged_KV_BSHD_BSHD_BSHD Paged_KV_BSHD_SBHD_SBHD Paged_KV_SBHD_BSHD_BSHD Paged_KV_SBHD_SBHD_SBHD
    Paged_KV_THD_BSHD_BSHD Paged_KV_THD_SBHD_SBHD BHSD_BHSD_BHSD"""
    + (" QKV_Layout_NOT_SET" if RELEASE >= (2, 21) else ""),
)
NVTEScalingMode = _numbered(
    "NVTEScalingMode",
    """DELAYED_TENSOR_SCALING MXFP8_1D_SCALING BLOCK_SCALING_1D BLOCK_SCALING_2D NVFP4_1D_SCALING
    INVALID_SCALING""",
)
CommOverlapType = _numbered("CommOverlapType", "RS AG", prefix="")
NVTEQBHistogramMode = _numbered("NVTEQBHistogramMode", "TWO_KERNEL FUSED_ATOMIC", prefix="")
NVTERoutingMapFormat = _numbered("NVTERoutingMapFormat", "BYTEMAP BITMAP_U8", prefix="")
FP8FwdTensors = _numbered(
    "FP8FwdTensors", "1_INPUT 1_WEIGHT 1_OUTPUT 2_INPUT 2_WEIGHT 2_OUTPUT 3_INPUT 3_WEIGHT 3_OUTPUT", "GEMM"
)
FP8BwdTensors = _numbered("FP8BwdTensors", "OUTPUT1 INPUT1 OUTPUT2 INPUT2 OUTPUT3 INPUT3", "GRAD_")


def word(member):
    """`NVTE_PADDING_CAUSAL_MASK` gives "padding_causal_mask"."""
    return member.name.removeprefix("NVTE_").lower()
