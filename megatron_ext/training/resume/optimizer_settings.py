"""Let a resume change its learning rate, and name the optimizer's flags that a resume cannot change.

Megatron finds the saved state of a parameter group by the group's settings, its learning rates among them. So
it fails on a new --lr before it reaches the flags that say which rate holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from megatron.core.optimizer.optimizer import get_param_group_identifier_tuple

from ...errors import DirgeoError

type Group = dict[str, Any]
RATES = ("max_lr", "min_lr")
KEPT = {
    "betas": "--adam-beta1 --adam-beta2",
    "eps": "--adam-eps",
    "momentum": "--sgd-momentum --muon-momentum",
}
SCHEDULE = {
    "max_lr": "--lr",
    "min_lr": "--min-lr",
    "lr_warmup_steps": "the warm-up in samples",
    "lr_decay_steps": "the decay in samples",
    "lr_decay_style": "--lr-decay-style",
    "start_wd": "the first weight decay",
    "end_wd": "the last weight decay",
    "wd_incr_steps": "the run's length in samples",
    "wd_incr_style": "--weight-decay-incr-style",
}


class OptimizerSettings:
    """Reconciles the flags with the saved state. Make it before the load changes the groups."""

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self.asked = [dict(group) for group in optimizer.param_groups]

    def check_schedule(self, state: dict[str, Any]) -> None:
        if self.scheduler.override_opt_param_scheduler or self.scheduler.use_checkpoint_opt_param_scheduler:
            return
        saved, asked = state.get("opt_param_scheduler") or {}, self.scheduler.state_dict()
        if changed := [
            f"{name} was {saved[key]} and is {asked[key]}"
            for key, name in SCHEDULE.items()
            if saved.get(key, asked[key]) != asked[key]
        ]:
            raise DirgeoError(
                f"The schedule is not the checkpoint's: {', '.join(changed)}. Pass "
                "--override-opt-param-scheduler to follow the flags, or --use-checkpoint-opt-param-scheduler."
            )

    def match_groups(self, state: dict[str, Any]) -> bool:
        """Give the groups their saved rates, by which Megatron finds them. Tell whether it will find all."""
        groups, saved = self.optimizer.param_groups, list(_groups_in(state.get("optimizer")))
        _take_rates(groups, saved)
        return not saved or set(map(_identity, groups)) <= set(map(_identity, saved))

    def settle(self) -> list[str]:
        """After the load, set the rates that hold, and name the flags that do not."""
        pairs = list(zip(self.asked, self.optimizer.param_groups, strict=True))
        notes = []
        for key, flags in KEPT.items():
            if kept := [group[key] for old, group in pairs if key in old and _differ(old[key], group[key])]:
                notes.append(f"WARNING: ignored: {flags} (a resume keeps the saved {key}, {kept[0]})")
        if self.scheduler.override_opt_param_scheduler:
            # Megatron gives every group --lr, also those that --decoupled-lr or --use-mup set apart.
            for old, group in pairs:
                group.update({key: old[key] for key in RATES if key in old})
        self.scheduler.step(increment=0)
        return notes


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


def _identity(group: Group) -> tuple:
    """Which groups are the experts' follows from the layout, which may change."""
    return get_param_group_identifier_tuple(group | {"is_expert_parallel": False})


def _kind(group: Group) -> tuple:
    return group.get("default_config"), *_identity(group | dict.fromkeys(RATES))


def _rates(group: Group) -> tuple:
    return tuple(group.get(key) or 0.0 for key in RATES)
