"""Choose a run's QKV path from its flags alone, so that a resume and an A/B's arms take the same one."""

from argparse import Namespace

from megatron.training.config import PretrainConfigContainer

from ..mcore.qkv.paths import AUTO, FUSED, MEGATRON_FUSED, PLAIN, obstacle
from ..settings.table import uses_cuda_graphs, uses_te_attention
from .model import QKV_PATH, put_metadata
from .step.batch import is_packed
from .zero.config import zero_stage


def choose_qkv_path(args: Namespace, run: PretrainConfigContainer) -> list[str]:
    """Put the path into the model's config, and say which it is."""
    config, asked = run.model.transformer, args.dirgeo_qkv_path
    path = FUSED if asked == AUTO else asked
    reason = path_obstacle(args, run, path)
    if asked == AUTO and not reason and uses_cuda_graphs(config):
        reason = f"it is untested under CUDA graphs; --dirgeo-qkv-path {FUSED} uses it anyway"
    path = PLAIN if reason else path
    put_metadata(run.model, QKV_PATH, path)
    config.fused_single_qkv_rope = path == MEGATRON_FUSED
    if not uses_te_attention(config):
        return []
    return [f"QKV path: {path}" + (f", not {FUSED}: {reason}" if reason else "")]


def path_obstacle(args: Namespace, run: PretrainConfigContainer, path: str) -> str | None:
    """Say why a run cannot take `path`, if it cannot."""
    if path == PLAIN:
        return None
    return obstacle(run.model.transformer, path) or _launch_obstacle(args, run, path)


def _launch_obstacle(args: Namespace, run: PretrainConfigContainer, path: str) -> str | None:
    """Return why the launch settings rule out `path`. The model's config does not show these settings."""
    model, config = run.model, run.model.transformer
    unsupported = {
        "--spec": args.spec,
        "ModelOpt's layers": model.transformations is not None or model.restore_modelopt_state,
        "FSDP": args.use_megatron_fsdp or args.use_torch_fsdp2,
        "--qk-layernorm under ZeRO-3": config.qk_layernorm and zero_stage(args) == 3,
    }
    if path == MEGATRON_FUSED:
        unsupported["packed batches"] = is_packed(run)
        unsupported["--qk-layernorm and --rotary-percent together"] = (
            config.qk_layernorm and model.rotary_percent < 1
        )
    return next((f"it cannot run with {name}" for name, is_used in unsupported.items() if is_used), None)
