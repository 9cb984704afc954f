"""Put dirgeo's safeguards around Megatron's reading of a checkpoint."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import load_args_from_checkpoint
from megatron.training.global_vars import get_train_state

from ...checkpoints.history import history_of
from ...checkpoints.locate import iteration_of
from ...checkpoints.record import ARGUMENT, RAMP_KEY
from ...compat.fixes.checkpoint_hooks import watching_reads
from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ...geometry.ramp import Ramp
from ...settings.definition import Part
from ..megatron_errors import as_users_mistake
from .changes import LENGTH, TENSORS, Changes, GivenFlags
from .optimizer_settings import OptimizerSettings, place_in_schedule
from .start import Start
from .tensors import Allowed, Comparison, compare_request, compare_state, judge, optimizer_misfit
from .untrusted import data_only, reading_fp8_state

_MAY_MISS = ("log_unexpected", "log_all", "ignore_all")
"""The values of --dist-ckpt-strictness with which Megatron leaves missing tensors as they are."""


def take_checkpoint_arguments(args: Namespace, flags: GivenFlags, start: Start | None) -> None:
    """Carry out --use-checkpoint-args, under which the saved model overrides the typed one."""
    if start is None:
        if args.load is None and args.pretrained_checkpoint is None:
            raise DirgeoError("--use-checkpoint-args needs --load or --pretrained-checkpoint.")
        return
    place = {"load": str(start.folder.parent), "ckpt_step": _step(start), "non_persistent_ckpt_type": None}
    # Megatron would import the saved --spec. `take_saved_settings` takes it only from a trusted checkpoint.
    given = {name: getattr(args, name) for name in {*place, "spec", *(flags.declared & vars(args).keys())}}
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
        is_anew = start is not None and start.weights_only
        self.loads_optimizer = not (is_anew or args.no_load_optim or args.skip_train)
        self.loads_generators = not (is_anew or args.no_load_rng)
        self.has_loaded = False
        self.model: list[Any] = []
        self.settings: OptimizerSettings | None = None
        self.node_local: dict[str, Any] | None = None
        """The arguments and the schedule of a node-local checkpoint, if Megatron has found one."""

    def __call__(self, load: Any, model: Any, optimizer: Any, scheduler: Any, **options: Any) -> Any:
        start = self.start
        if self.loads_optimizer and optimizer is not None and not optimizer.is_stub_optimizer:
            self.settings = OptimizerSettings(optimizer, scheduler, self.args, self.changes)
        self.model = unwrap_model(model)
        fault = f"Megatron cannot load {start.folder if start else self.args.load} with these flags"
        with (
            _reading(self.args, start),
            reading_fp8_state() if start or self.args.non_persistent_ckpt_type == "local" else nullcontext(),
            as_users_mistake(fault=fault),
            watching_reads(self._check_request, self._check_state),
        ):
            result = load(model, optimizer, scheduler, **options, **self._selectors())
        if start and not self.has_loaded:
            raise DirgeoError(
                f"{start.folder} is gone, so Megatron would start the run from the beginning. Restore that "
                "folder."
            )
        if self.settings and self.has_loaded:
            self.settings.settle()
        if (loaded := self.loaded()) and not loaded.weights_only and scheduler is not None:
            self._place_schedule(loaded, scheduler)
        return result

    def loaded(self) -> Start | None:
        """Return the checkpoint that Megatron has read. Only the ranks can find a node-local one."""
        if self.node_local is None:
            return self.start
        state, saved = get_train_state(), self.node_local["args"]
        folder = Path(self.args.non_persistent_local_ckpt_dir)
        return Start(
            folder,
            self.start.edit if self.start else None,
            finetune=False,
            history=history_of(folder, saved),
            is_own=True,
            arguments=saved,
            step=state.iteration,
            samples=state.consumed_train_samples,
            resumes_after=state.iteration,
            schedule=self.node_local["opt_param_scheduler"] or {},
        )

    def _selectors(self) -> dict[str, Any]:
        """Return the options with which Megatron reads the planned folder and no other.

        Without them, Megatron prefers a later non-persistent checkpoint even to --ckpt-step.
        """
        if (start := self.start) is None:
            return {}
        looks_on_nodes = self.args.non_persistent_ckpt_type == "local" and not self.args.ckpt_step
        return {
            "load_dir": str(start.folder.parent),
            "ckpt_step": _step(start),
            "finetune": start.finetune,
            "load_optim": not self.args.no_load_optim,
            "pretrained_checkpoint": None,
            "non_persistent_ckpt_type": "local" if looks_on_nodes else None,
        }

    def _place_schedule(self, start: Start, scheduler: Any) -> None:
        """Restore the run's position in the learning rate's schedule.

        Megatron loses the position without the optimizer's state, and miscounts it at a new batch size.
        """
        scheduler.num_steps = place_in_schedule(start, self.args, get_train_state())
        before = get_canonical_lr_for_logging(scheduler.optimizer.param_groups)
        scheduler.step(increment=0)
        after = get_canonical_lr_for_logging(scheduler.optimizer.param_groups)
        if self.settings and LENGTH & self.changes.differences.keys() and before != after:
            self.say(f"the schedule now ends with the run, so the learning rate continues from {after:.3g}")

    def _check_request(self, request: dict[str, Any]) -> None:
        if self.start:
            self._judge(compare_request(request, self.start.folder), self.start.folder)

    def _check_state(self, state: dict[str, Any], folder: Path | None, is_whole: bool) -> None:
        self.has_loaded = True
        if folder is None:
            check_node_local(state.get("args"), self.args, self.start)
            self.node_local = {key: state.get(key) for key in ("args", "opt_param_scheduler")}
        elif self.start is None or folder.resolve() != self.start.folder.resolve():
            planned = self.start.folder if self.start else "random weights"
            raise DirgeoError(
                f"This launch expected to start from {planned}, but Megatron has found {folder}. Another "
                "job is saving there. Stop that job, or launch this one again."
            )
        elif is_whole and any(folder.glob("mp_rank_*")):
            self._judge(compare_state(state, self.model), folder)
        if is_whole and self.loads_generators:
            self._keep_own_generators(state)
        if self.settings and not self.settings.match_groups(state):
            raise optimizer_misfit(folder or Path(self.args.load), self.changes)

    def _keep_own_generators(self, state: dict[str, Any]) -> None:
        """Keep this device's random state if the saved state is from another kind of device.

        A CPU and a GPU have different random generators, and Megatron would fail on the other kind's state.
        """
        saved, own = state.get("rng_state"), torch.cuda.get_rng_state()
        if not isinstance(saved, list):  # it is missing, or from FSDP, which runs only on GPUs
            return
        foreign = [entry for entry in saved if entry["cuda_rng_state"].shape != own.shape]
        for entry in foreign:
            entry.update(cuda_rng_state=own, rng_tracker_states=get_cuda_rng_tracker().get_states())
        if foreign:
            self.say(
                "The checkpoint was saved on another kind of device, so its random state cannot be "
                "restored. Dropout is seeded again from --seed."
            )

    def _judge(self, found: Comparison, folder: Path) -> None:
        changes = self.changes
        is_declared = TENSORS in changes.flags.declared or any(
            part is Part.MODEL and name in changes.flags.declared
            for name, part, _, _ in changes.differences.values()
        )
        is_lenient = self.args.dist_ckpt_strictness in _MAY_MISS
        allowed = Allowed(is_declared or is_lenient, is_declared, is_lenient or not self.loads_optimizer)
        for note in judge(found, folder, changes, allowed):
            self.say(note)


def _step(start: Start) -> int | None:
    return iteration_of(start.folder) or None


def check_node_local(saved: Namespace | None, args: Namespace, start: Start | None) -> None:
    """Refuse a node-local checkpoint that is not from the planned run. It cannot be read before the load."""
    if start and start.finetune:
        raise DirgeoError(
            "Megatron has found a node-local checkpoint. It would start a fine-tune from that checkpoint, "
            "and reset the step count to 0. To resume the run that saved the checkpoint, drop "
            "--pretrained-checkpoint and --finetune. To start a new run, delete the contents of the "
            "node-local checkpoint's folder."
        )
    (edit, ramp), (planned_edit, planned_ramp) = (
        (getattr(each, ARGUMENT, None) or Edit(NONE).to_dict(), getattr(each, RAMP_KEY, None))
        for each in (saved, args)
    )
    if ramp != planned_ramp or (not ramp and edit != planned_edit):
        raise DirgeoError(
            f"The node-local checkpoint was saved with {_describe(edit, ramp)}, but this launch asks for "
            f"{_describe(planned_edit, planned_ramp)}. Pass the --dirgeo-* flags that the checkpoint was "
            "saved with, or delete the contents of --non-persistent-local-ckpt-dir."
        )


def _describe(edit: dict[str, Any], ramp: dict[str, Any] | None) -> str:
    return f"a ramp {Ramp.from_dict(ramp)}" if ramp else f"the edit {Edit.from_dict(edit)}"


def _reading(args: Namespace, start: Start | None) -> AbstractContextManager[None]:
    # A node-local checkpoint is itself a pickled object.
    is_trusted = args.dirgeo_trust_checkpoint or args.non_persistent_ckpt_type == "local"
    return nullcontext() if is_trusted or start is None else data_only(start.folder)
