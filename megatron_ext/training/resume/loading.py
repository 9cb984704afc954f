"""Put dirgeo's safeguards around Megatron's reading of a checkpoint."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import load_args_from_checkpoint
from megatron.training.global_vars import get_train_state

from ...checkpoints.record import ARGUMENT, RAMP_KEY
from ...compat.fixes.checkpoint_hooks import around_loading, watching_reads
from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ..megatron_errors import as_users_mistake
from .model_changes import Changes
from .optimizer_settings import OptimizerSettings
from .start import Start
from .tensors import Allowed, Comparison, compare_request, compare_state, judge, optimizer_misfit
from .untrusted import data_only

_MAY_MISS = ("log_unexpected", "log_all", "ignore_all")
"""The values of --dist-ckpt-strictness with which Megatron leaves missing tensors as they are."""


def take_checkpoint_arguments(args: Namespace, start: Start | None) -> None:
    """Carry out --use-checkpoint-args."""
    if args.load is None and args.pretrained_checkpoint is None:
        raise DirgeoError("--use-checkpoint-args needs --load or --pretrained-checkpoint.")
    if start is None:
        return
    step = start.selectors.get("ckpt_step")
    place = {"load": str(start.folder.parent), "ckpt_step": step, "non_persistent_ckpt_type": None}
    given = {name: getattr(args, name) for name in place}
    with _reading(args, start):
        vars(args).update(place)
        load_args_from_checkpoint(args)
    vars(args).update(given)


class CheckedLoad:
    """Loads the checkpoint that the run was planned from, and refuses one that does not fit."""

    def __init__(
        self, args: Namespace, start: Start | None, changes: Changes, say: Callable[[str], None]
    ) -> None:
        self.args, self.start, self.changes, self.say = args, start, changes, say
        is_anew = start is not None and (start.finetune or start.is_release)
        self.loads_optimizer = not (is_anew or args.no_load_optim or args.skip_train)
        self.loads_generators = not (is_anew or args.no_load_rng)
        self.has_loaded = False
        self.model: list[Any] = []
        self.settings: OptimizerSettings | None = None
        self.saved_arguments = start.arguments if start else None
        """Those of the checkpoint that was loaded."""

    def install(self) -> None:
        around_loading(self._load)

    def _load(self, load: Any, model: Any, optimizer: Any, scheduler: Any, **options: Any) -> Any:
        start = self.start
        if self.loads_optimizer and optimizer is not None and not optimizer.is_stub_optimizer:
            self.settings = OptimizerSettings(optimizer, scheduler)
        self.model = unwrap_model(model)
        fault = f"Megatron cannot load {start.folder if start else self.args.load} with these flags"
        with (
            _reading(self.args, start),
            as_users_mistake(fault=fault),
            watching_reads(self._check_request, self._check_state),
        ):
            result = load(model, optimizer, scheduler, **options, **(start.selectors if start else {}))
        if start and not self.has_loaded:
            raise DirgeoError(f"{start.folder} is gone, and Megatron would start again. Restore it.")
        for note in self.settings.settle() if self.settings and self.has_loaded else ():
            self.say(note)
        if self.args.no_load_optim and scheduler is not None and get_train_state().consumed_train_samples:
            self._place_schedule(scheduler)
        return result

    def _place_schedule(self, scheduler: Any) -> None:
        """With the optimizer's state, Megatron also leaves out the run's place in its schedule."""
        if self.start and (self.start.finetune or self.start.is_release):
            return
        if scheduler.override_opt_param_scheduler:
            scheduler.step(increment=get_train_state().consumed_train_samples)
        elif scheduler.lr_warmup_steps or scheduler.lr_decay_style != "constant":
            self.say(
                "WARNING: with --no-load-optim, the learning rate starts its schedule again. To go on from "
                "the run's place in it, add --override-opt-param-scheduler."
            )

    def _check_request(self, request: dict[str, Any]) -> None:
        if self.start:
            self._judge(compare_request(request, self.start.folder), self.start.folder)

    def _check_state(self, state: dict[str, Any], folder: Path | None, is_whole: bool) -> None:
        self.has_loaded = True
        self.saved_arguments = state.get("args")
        if folder is None:
            check_node_local(self.saved_arguments, self.args, self.start)
        elif self.start is None or folder.resolve() != self.start.folder.resolve():
            planned = self.start.folder if self.start else "random weights"
            raise DirgeoError(
                f"This run was planned from {planned}, and Megatron has found {folder}. Another job is "
                "saving there. Stop it, or launch again."
            )
        elif is_whole and any(folder.glob("mp_rank_*")):
            self._judge(compare_state(state, self.model), folder)
        if is_whole and self.loads_generators:
            self._keep_own_generators(state)
        if self.settings:
            self.settings.check_schedule(state)
            if not self.settings.match_groups(state):
                raise optimizer_misfit(folder or Path(self.args.load), self.changes)

    def _keep_own_generators(self, state: dict[str, Any]) -> None:
        """A CPU and a GPU have different random generators, and Megatron would fail on the other's state."""
        saved, own = state.get("rng_state"), torch.cuda.get_rng_state()
        if not isinstance(saved, list):  # it is missing, or from FSDP, which runs only on GPUs
            return
        foreign = [entry for entry in saved if entry["cuda_rng_state"].shape != own.shape]
        for entry in foreign:
            entry.update(cuda_rng_state=own, rng_tracker_states=get_cuda_rng_tracker().get_states())
        if foreign:
            self.say("The checkpoint is from another kind of device, so dropout starts again from --seed.")

    def _judge(self, found: Comparison, folder: Path) -> None:
        may_miss = self.args.dist_ckpt_strictness in _MAY_MISS
        # Megatron lets only a fine-tune leave out layers, and says so after the load.
        may_drop = "num_layers" not in self.changes.flags or bool(self.start and self.start.finetune)
        allowed = Allowed(may_miss, may_drop, not self.loads_optimizer)
        for note in judge(found, folder, self.changes, allowed):
            self.say(note)


def check_node_local(saved: Namespace | None, args: Namespace, start: Start | None) -> None:
    """Refuse a node-local checkpoint that is not of the planned run. It cannot be read before the load."""
    if start and start.finetune:
        raise DirgeoError(
            "Megatron has found a node-local checkpoint, and would count its steps from 0 again. To resume "
            "it, drop --pretrained-checkpoint and --finetune. To start anew, empty its folder."
        )
    ramp = getattr(saved, RAMP_KEY, None)
    edit, planned = (getattr(each, ARGUMENT, None) or Edit(NONE).to_dict() for each in (saved, args))
    if ramp != getattr(args, RAMP_KEY) or (not ramp and edit != planned):
        raise DirgeoError(
            f"The node-local checkpoint has {Edit.from_dict(edit)}{' on a ramp' if ramp else ''}, and this "
            f"run was planned with {Edit.from_dict(planned)}. Give the --dirgeo-* flags that it was saved "
            "with, or empty --non-persistent-local-ckpt-dir."
        )


def _reading(args: Namespace, start: Start | None) -> AbstractContextManager[None]:
    # A node-local checkpoint is itself a pickled object.
    is_trusted = args.dirgeo_trust_checkpoint or args.non_persistent_ckpt_type == "local"
    return nullcontext() if is_trusted or start is None else data_only(start.folder)
