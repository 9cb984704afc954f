"""Make a changed setting of the optimizer take effect on a resume, and keep the run's place in its schedule.

Megatron's load overwrites each parameter group with the saved group. It matches the groups by their settings,
which include the learning rates. So it fails on a new --lr before it decides which rate to use.
"""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from megatron.core.optimizer.optimizer import get_param_group_identifier_tuple
from megatron.training.state import TrainState

from ...errors import DirgeoError
from ...settings.definition import Part, part_of
from .changes import BATCH, CHANGE, LENGTH, SCHEDULE, Changes
from .start import Start

type Group = dict[str, Any]
RATES = ("max_lr", "min_lr")
_OF_THE_SCHEDULE = (*RATES, "start_wd", "end_wd", "wd_mult", "lr_mult")
_STATE = ("params", "step")
_CONSTANTS = {"betas": ("adam_beta1", "adam_beta2"), "eps": ("adam_eps",)}


class OptimizerSettings:
    """Reconciles the flags with the saved state. Make it before the load changes the groups."""

    def __init__(self, optimizer: Any, scheduler: Any, args: Namespace, changes: Changes) -> None:
        self.optimizer, self.flags = optimizer, changes.flags
        self.asked = [dict(group) for group in optimizer.param_groups]
        # A checkpoint of an earlier release may hold other values than its flags. The saved values apply
        # until the user declares a change.
        changed = changes.differences.keys() | changes.flags.declared
        rescheduled = BATCH if args.use_checkpoint_opt_param_scheduler else BATCH | LENGTH | SCHEDULE
        self.follows_flags = bool(args.override_opt_param_scheduler or changed & rescheduled)
        others = changed - BATCH - LENGTH - SCHEDULE - {"micro_batch_size"}
        self.has_new_settings = any(part_of(name) is Part.OPTIMIZATION for name in others)
        scheduler.override_opt_param_scheduler = self.follows_flags
        scheduler.use_checkpoint_opt_param_scheduler = not self.follows_flags

    def match_groups(self, state: dict[str, Any]) -> bool:
        """Set each group's rates to the saved ones, and return whether Megatron will then find all groups."""
        groups, saved = self.optimizer.param_groups, list(_groups_in(state.get("optimizer")))
        if not self.has_new_settings:
            self._refuse_other_constants(saved)
        _take_rates(groups, saved)
        return not saved or set(map(_identity, groups)) <= set(map(_identity, saved))

    def _refuse_other_constants(self, saved: list[Group]) -> None:
        """Refuse typed betas or an epsilon that differ from the values in the saved optimizer state.

        Stock Megatron and earlier releases saved a changed flag with the run, but kept using the old value.
        """
        for key, names in _CONSTANTS.items():
            typed = [self.flags.name_of(name) for name in names if name in self.flags.typed]
            held, asked = ({_listed(x[key]) for x in groups if key in x} for groups in (saved, self.asked))
            if typed and held and asked and held.isdisjoint(asked):
                raise DirgeoError(
                    f"The optimizer was trained with {key} = {min(held)}, but the flags ask for "
                    f"{min(asked)}. To keep the saved value, drop --{' and --'.join(typed)}. "
                    f"To make the change, add: {CHANGE} {' '.join(typed)}"
                )

    def settle(self) -> None:
        """After the load, put back what the flags have changed."""
        for asked, group in zip(self.asked, self.optimizer.param_groups, strict=True):
            for key in asked.keys() - {*_STATE, "lr"}:
                if self.follows_flags if key in _OF_THE_SCHEDULE else self.has_new_settings:
                    group[key] = asked[key]


def place_in_schedule(start: Start, args: Namespace, state: TrainState) -> int:
    """Return how far the run is along its schedule, in the samples that Megatron's scheduler counts.

    Under --train-iters, Megatron turns every bound of the schedule into samples by the present batch size.
    So the place must be counted at that size too, whatever size the earlier steps had.
    """
    saved = vars(start.arguments or Namespace())
    in_steps, was_in_steps = (
        bool(x.get("train_iters")) and not x.get("step_batch_size_schedule") for x in (vars(args), saved)
    )
    place = start.schedule.get("num_steps")
    is_renumbered = args.override_ckpt_iteration is not None and args.override_opt_param_scheduler
    if place is None or is_renumbered or in_steps != was_in_steps:
        return int(state.iteration * args.global_batch_size if in_steps else state.consumed_train_samples)
    # The saved place leaves out the steps that fp16 has skipped.
    return round(place * args.global_batch_size / saved["global_batch_size"]) if in_steps else int(place)


def _listed(value: Any) -> str:
    return ", ".join(f"{x:g}" for x in (value if isinstance(value, list | tuple) else [value]))


def _groups_in(state: Any) -> Iterator[Group]:
    """Find the parameter groups in a saved state. Each kind of optimizer nests them differently."""
    if isinstance(state, dict) and "max_lr" in state:
        yield state
    elif isinstance(state, dict | list):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _groups_in(part)


def _take_rates(groups: list[Group], saved: Iterable[Group]) -> None:
    """Copy the saved rates into `groups`.

    Among groups that differ only in their rates, the old and the new rates are paired in order of size.
    """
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
    """Return Megatron's key for a group, but ignore `is_expert_parallel`, which changes with the layout."""
    return get_param_group_identifier_tuple(group | {"is_expert_parallel": False})


def _kind(group: Group) -> tuple:
    return group.get("default_config"), *_identity(group | dict.fromkeys(RATES))


def _rates(group: Group) -> tuple:
    return tuple(group.get(key) or 0.0 for key in RATES)
