"""Fix how Megatron loads an optimizer's groups when the expert-parallel size has changed."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import merge
from megatron.core.optimizer.optimizer import get_param_group_identifier_tuple

from ..patching import wrap

type State = dict[Any, Any]
ASIDE = "optimizer_by_parameter"
MASTERS = "fp32_from_fp16_params"


def regroup_optimizer_state() -> None:
    """Redistribute the saved parameter groups to the optimizers of this run.

    Upstream: with expert parallelism, Megatron chains a second optimizer for the experts. The moments are
    stored by parameter and fit any layout, but the groups' settings and the step count are stored as the
    chain was nested. Under another nesting, Megatron fails to find them.
    """
    wrap(dist_checkpointing, "load")(_load_regrouped)


def _identity(group: State) -> tuple[Any, ...]:
    """Return what Megatron matches parameter groups by, apart from their place in the layout."""
    return get_param_group_identifier_tuple(group | {"is_expert_parallel": False})


def _load_regrouped(load: Any, request: State, folder: str, *args: Any, **kwargs: Any) -> Any:
    wanted = list(_optimizers(request.get("optimizer")))
    stored = dist_checkpointing.load_common_state_dict(folder).get("optimizer") if wanted else None
    saved = list(_optimizers(stored))
    identities = [{_identity(group) for each in side for group in _groups(each)} for side in (wanted, saved)]
    # A group that is empty on a pipeline stage, here or at the save, also breaks Megatron's merge.
    has_gaps = any(not group for each in (*wanted, *saved) for group in each.get(MASTERS, ()))
    if (_nesting(wanted) == _nesting(saved) and not has_gaps) or not identities[0] <= identities[1]:
        return load(request, folder, *args, **kwargs)
    # Under its own key, Megatron would merge the loaded tensors into the saved nesting.
    aside = {ASIDE if key == "optimizer" else key: value for key, value in request.items()}
    result = load(aside, folder, *args, **kwargs)
    state = result[0] if isinstance(result, tuple) else result
    state["optimizer"] = _completed(request["optimizer"], state.pop(ASIDE, {}), saved)
    return result


def _optimizers(state: Any) -> Iterator[State]:
    """Yield the state of each optimizer in a chain. Skip an optimizer that is stored in flat buffers."""
    if isinstance(state, dict):
        if isinstance(inner := _inner(state), dict) and isinstance(inner.get("param_groups"), list):
            yield state
        else:
            for member in state.values():
                yield from _optimizers(member)


def _inner(optimizer: State) -> Any:
    """Return the state of the torch optimizer. Only an optimizer with master weights wraps that state."""
    return optimizer.get("optimizer", optimizer)


def _groups(optimizer: State) -> list[State]:
    return _inner(optimizer)["param_groups"]


def _nesting(optimizers: list[State]) -> list[Any]:
    return [
        ("optimizer" in each, list(map(get_param_group_identifier_tuple, _groups(each))))
        for each in optimizers
    ]


def _completed(wanted: State, loaded: State, saved: list[State]) -> State:
    """Add the saved settings to what was loaded by parameter, in the nesting of `wanted`."""
    if "param_groups" not in _inner(wanted):
        return {key: _completed(member, loaded.get(key, {}), saved) for key, member in wanted.items()}
    # The dense optimizer comes first and wins, since the expert optimizer may be empty on the saving rank.
    sources = {_identity(group): (each, group) for each in reversed(saved) for group in _groups(each)}
    groups = []
    for group in _groups(wanted):
        source, settings = sources[_identity(group)]
        settings = {key: value for key, value in settings.items() if key != "params"}
        groups.append(deepcopy(settings) | {"is_expert_parallel": group["is_expert_parallel"]})
    step = {key: value for key, value in _inner(source).get("state", {}).items() if key == "common_step"}
    common: State = {"param_groups": groups, "state": deepcopy(step)}
    if "optimizer" in wanted:
        kept = {key: wanted[key] for key in ("param_state_sharding_type",) if key in wanted}
        kept |= {key: deepcopy(source[key]) for key in ("grad_scaler",) if key in source}
        common = {"optimizer": common, **kept}
    if MASTERS in wanted:  # the load leaves out the lists of empty groups
        filled = iter(loaded.pop(MASTERS, ()))
        common[MASTERS] = [next(filled) if group else [] for group in wanted[MASTERS]]
    return merge(common, loaded)


PATCHES = [regroup_optimizer_state]
