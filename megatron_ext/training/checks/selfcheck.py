"""Compare this run's attention and edit with the dense reference, before the model is built."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention, set_attention_backend
from megatron.training import print_rank_0
from megatron.training.config import PretrainConfigContainer

from ...compat import mend_sink_gradients
from ...errors import DirgeoError, explaining
from ...geometry.dispatch import why_not_triton
from ...geometry.edit import NONE, VALUE_SITES, Edit
from ...mcore import selfcheck
from ...mcore.qkv.paths import PLAIN
from ...mcore.qkv.selfcheck import Preparation, distance_from_plain
from ...mcore.selfcheck import ContextParallel, Problem, tolerance, worst_error
from ...settings.table import uses_te_attention
from ...versions import describe_versions
from ..model import QKV_PATH
from ..step.batch import is_packed


def compare_with_reference(run: PretrainConfigContainer, edit: Edit) -> None:
    """Check attention, the edit and the QKV path against their references.

    Attention is checked even without an edit, since a baseline on a broken kernel is just as costly.
    """
    config = run.model.transformer
    set_attention_backend(config)
    mend_sink_gradients(config)
    problems = list(dict.fromkeys(_attention_problems(config, is_packed(run))))
    cases = {edit.value_site or NONE: problems}
    cases |= {site: problems[:1] for site in edit.sites if site not in (NONE, *VALUE_SITES)}
    for site, its_problems in cases.items():
        error = max(_checked_error(problem, edit, site) for problem in its_problems)
        print_rank_0(f"dirgeo: {_name(site)} matches the dense reference to {error:.1e}, gradients included")
    if (path := run.model.extra_checkpoint_metadata.get(QKV_PATH, PLAIN)) != PLAIN:
        # As Megatron's rotary embedding counts them.
        rotated = 2 * math.ceil(int(config.kv_channels * min(run.model.rotary_percent, 1)) / 2)
        preparation = Preparation(rotated, config.qk_layernorm, config.layernorm_zero_centered_gamma)
        error = max(_checked_path(problem, preparation, edit, path) for problem in problems)
        print_rank_0(f"dirgeo: the {path} QKV path matches the plain one to {error:.1e}, gradients included")


def _attention_problems(config: TransformerConfig, packed: bool) -> Iterator[Problem]:
    """Yield each layer's test problems. Layers can differ in their window and their context exchange."""
    on_gpu = torch.cuda.is_available()
    problem = Problem(
        selfcheck.TRANSFORMER_ENGINE if uses_te_attention(config) else selfcheck.TORCH,
        torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"),
        config.params_dtype,
        config.kv_channels,
        config.num_attention_heads // config.num_query_groups,
        packed=packed,
        softmax_type=config.softmax_type,
    )
    if config.multi_latent_attention:
        head_dim = config.qk_head_dim + config.qk_pos_emb_head_dim
        # Megatron pads the values of a packed batch to the size of the keys.
        problem = replace(problem, head_dim=head_dim, value_dim=None if packed else config.v_head_dim)
    for layer in range(config.num_layers):
        windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer + 1)
        ours = replace(
            problem, window=selfcheck.LENGTH // 4 if windowed and config.window_size[0] >= 0 else None
        )
        if config.context_parallel_size == 1 or config.dynamic_context_parallel:
            yield ours
        if group := _context_group(config):
            context = _context(config, layer, group)
            # The reference is quadratic in the length, which grows with the ranks.
            heads_per_group = min(problem.heads_per_group, 2)
            yield replace(ours, context=context, heads_per_group=heads_per_group)


def _context_group(config: TransformerConfig) -> dist.ProcessGroup | None:
    """The ranks that share a sequence. If they change with each batch, the smallest possible group."""
    if not config.dynamic_context_parallel:
        return parallel_state.get_context_parallel_group() if config.context_parallel_size > 1 else None
    ranks = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
    sizes = parallel_state.get_valid_dynamic_context_parallel_group_sizes(ranks)
    size = min((x for x in sizes if x >= max(2, config.min_dynamic_context_parallel_size)), default=None)
    return parallel_state.get_dynamic_data_context_parallel_groups(group_size=size) if size else None


def _context(config: TransformerConfig, layer: int, group: dist.ProcessGroup) -> ContextParallel:
    comm_type = config.cp_comm_type[layer] if isinstance(config.cp_comm_type, list) else config.cp_comm_type
    levels = parallel_state.get_hierarchical_context_parallel_groups() if comm_type == "a2a+p2p" else ()
    return ContextParallel(group, comm_type or "p2p", tuple(levels))


def _checked_error(problem: Problem, edit: Edit, site: str) -> float:
    advice = f"{describe_versions()}. `dirgeo doctor` shows which backends work here."
    if site != NONE and why_not_triton(torch.empty(1, dtype=problem.dtype, device=problem.device)) is None:
        advice += " To test without the Triton kernels and the in-place edit, set DIRGEO_KERNELS=torch."
    what, measure = (
        f"{_name(site)} on the {problem.backend} backend",
        partial(worst_error, problem, edit, site),
    )
    return _checked(problem, measure, what, "away from the dense reference", advice)


def _checked_path(problem: Problem, preparation: Preparation, edit: Edit, path: str) -> float:
    advice = f"{describe_versions()}. Pass --dirgeo-qkv-path {PLAIN}."
    measure = partial(distance_from_plain, problem, preparation, edit, path)
    return _checked(problem, measure, f"The {path} QKV path", "away from the plain one", advice)


def _checked(problem: Problem, measure: Callable[[], float], what: str, away: str, advice: str) -> float:
    """The worst error over all ranks, which stop together if it is too large."""
    flags = [f"--cp-comm-type {problem.context.comm_type}"] if problem.context else []
    flags += [f"--softmax-type {problem.softmax_type}"] if problem.softmax_type != "vanilla" else []
    where = what + (f", with {' and '.join(flags)}," if flags else "")
    kinds = AssertionError, OSError, RuntimeError, ValueError
    with explaining(f"{where} fails on a tiny problem", advice, kinds):
        error = torch.tensor(measure(), device=problem.device)
    dist.all_reduce(error, dist.ReduceOp.MAX)
    if error > tolerance(problem):
        raise DirgeoError(
            f"{where} is {error:.1e} {away} in {problem.dtype}; "
            f"the limit is {tolerance(problem):.0e}.\n{advice}"
        )
    return float(error)


def _name(site: str) -> str:
    return "attention" if site == NONE else site
