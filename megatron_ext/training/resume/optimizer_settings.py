"""Let a resume change its learning rate, and name the optimizer's flags that a resume cannot change.

Megatron finds the saved state of a parameter group by the group's settings, its learning rates among them. So
it fails on a new --lr before it reaches the flags that say which rate holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from megatron.core.optimizer.optimizer import get_param_group_identifier_tuple
from megatron.training import print_rank_0

from ...errors import DirgeoError

type Group = dict[str, Any]
RATES = ("max_lr", "min_lr")
KEPT = {
    "betas": "--adam-beta1 --adam-beta2",
    "eps": "--adam-eps",
    "momentum": "--sgd-momentum --muon-momentum",
}


@contextmanager
def settings_reconciled(optimizer: Any, scheduler: Any) -> Iterator[None]:
    """Surround Megatron's `load_checkpoint`."""
    if optimizer is None or scheduler is None or getattr(optimizer, "is_stub_optimizer", False):
        yield
        return
    asked, load = [dict(group) for group in optimizer.param_groups], optimizer.load_state_dict

    def load_at_saved_rates(state: Any, *args: Any, **kwargs: Any) -> None:
        _take_rates(optimizer.param_groups, _groups_in(state))
        load(state, *args, **kwargs)

    try:
        with mock.patch.object(optimizer, "load_state_dict", load_at_saved_rates):
            yield
    except AssertionError as error:
        if not str(error).startswith("OptimizerParamScheduler"):
            raise
        values = str(error).partition("class input value ")[2].replace("checkpointvalue", "the saved")
        raise DirgeoError(
            f"The schedule is not the checkpoint's: the flags' {values}. Pass "
            "--override-opt-param-scheduler to follow the flags, or --use-checkpoint-opt-param-scheduler."
        ) from None
    pairs = list(zip(asked, optimizer.param_groups, strict=True))
    for key, flags in KEPT.items():
        if kept := [group[key] for old, group in pairs if key in old and _differ(old[key], group[key])]:
            print_rank_0(f"dirgeo: WARNING: ignored: {flags} (a resume keeps the saved {key}, {kept[0]})")
    if scheduler.override_opt_param_scheduler:
        # Megatron gives every group --lr, also those that --decoupled-lr or --use-mup set apart.
        for old, group in pairs:
            group.update({key: old[key] for key in RATES if key in old})
    scheduler.step(increment=0)


def _differ(first: Any, second: Any) -> bool:
    """A saved tuple can come back as a list."""
    return list(first) != list(second) if isinstance(first, tuple) else first != second


def _groups_in(state: Any) -> Iterator[Group]:
    """Each kind of optimizer nests its groups in another way."""
    if isinstance(state, dict) and "max_lr" in state:
        yield state
    elif isinstance(state, dict | list):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _groups_in(part)


def _take_rates(groups: list[Group], saved: Iterable[Group]) -> None:
    """Among groups that differ only in their rates, those that changed are paired in order of size."""
    ours, theirs = _rates_by_kind(groups), _rates_by_kind(saved)
    for group in groups:
        now, before = ours[_kind(group)], theirs[_kind(group)]
        new, old = sorted(now - before), sorted(before - now)
        if len(new) == len(old) and _rates(group) in new:
            group.update(zip(RATES, old[new.index(_rates(group))], strict=True))


def _rates_by_kind(groups: Iterable[Group]) -> dict[tuple, set[tuple]]:
    found = defaultdict(set)
    for group in groups:
        found[_kind(group)].add(_rates(group))
    return found


def _kind(group: Group) -> tuple:
    return group.get("default_config"), *get_param_group_identifier_tuple(group | dict.fromkeys(RATES))


def _rates(group: Group) -> tuple:
    return tuple(group.get(key) or 0.0 for key in RATES)
