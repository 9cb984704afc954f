"""Run the checks that need the ranks connected, before the first step."""

import secrets
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext

from ... import log
from ...checkpoints.history import HISTORY_KEY
from ...checkpoints.locate import how_to_track
from ...checkpoints.metadata import check_shards
from ...compat.fixes.checkpoint_hooks import around_loading
from ...compat.fixes.data import key_indexes_by_content
from ...errors import DirgeoError, refuse_all
from ...geometry.edit import NONE, Edit
from ...settings.definition import CONTENTS_KEY, Difference, Part
from ..cluster.agreement import on_first_rank
from ..configure import RunPlan
from ..resume.changes import EDIT, Changes
from ..resume.data_order import ORDER_KEY
from ..resume.data_position import count_remaining_steps, planned_state
from ..resume.descent import history_of_launch
from ..resume.loading import CheckedLoad
from ..resume.save_folder import writes_checkpoints
from ..resume.saving import SafeSaving
from ..resume.start import restart_point
from ..rules.declarations import refuse_undeclared, undeclared_settings
from ..rules.schedule import schedule_rules
from .contents import examine_contents
from .selfcheck import compare_with_reference


class Preflight(Callback):
    """Runs the checks. Use it as a context manager around `pretrain`, and also pass it as a callback."""

    def __init__(self, run: RunPlan) -> None:
        self.run = run
        self.saving = SafeSaving(run.args) if writes_checkpoints(run.args) else None
        self.digests: dict[str, str | None] = {}
        self.run_id = ""
        around_loading(lambda *arguments, **options: self.load(*arguments, **options))
        key_indexes_by_content(self.digests)

    def __enter__(self) -> "Preflight":
        return self

    def __exit__(self, *error: object) -> None:
        if self.saving:
            self.saving.release()

    def on_setup_start(self, context: CallbackContext) -> None:
        run = self.run
        if self.run_id:  # --inprocess-restart comes here again
            self.take_latest_checkpoint()
        self.check_ranks_agree()
        if self.saving:
            self.run_id = self.saving.claim(run.start)
        else:
            goes_on = run.start and not run.start.weights_only
            self.run_id = run.start.history.run if run.start and goes_on else on_first_rank(_new_id)
        if start := run.start:
            on_first_rank(lambda: _check_files(start.folder))  # one rank, since a large job's index is large
        self.settle_definition()
        compare_with_reference(run.config, run.edit)
        self.load = CheckedLoad(run.args, run.start, run.changes, self.say)

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The checkpoint has been loaded, and the datasets are built next."""
        run = self.run
        if (loaded := self.load.loaded()) and loaded is not run.start:
            if loaded.history.launch and loaded.history.run != self.run_id:
                raise DirgeoError(
                    f"{loaded.folder} holds the checkpoints of a different run. Give each run its own "
                    "--non-persistent-local-ckpt-dir."
                )
            run.start, run.changes = loaded, Changes.between(loaded, run.args, run.changes.flags)
            self.settle_definition()

    def on_train_start(self, context: CallbackContext) -> None:
        if self.saving:
            self.saving.watch_exit_signal()

    def say(self, note: str) -> None:
        self.run.notes.append(note)
        log.info(note)

    def take_latest_checkpoint(self) -> None:
        run = self.run
        if self.saving and (start := restart_point(run.args)) and start.history.launch == self.launch_id:
            run.start, run.changes = start, replace(run.changes, differences={})
            run.args.no_load_optim = run.args.no_save_optim
            run.args.override_ckpt_iteration = run.config.checkpoint.override_ckpt_iteration = None

    def settle_definition(self) -> None:
        """Refuse an undeclared change, and put what defines the run into the arguments that it saves."""
        run = self.run
        args, start, changes = run.args, run.start, run.changes
        count_remaining_steps(state := planned_state(start, args))
        refuse_all(schedule_rules(args, start, changes, run.ramp, run.config.train.train_iters))
        contents = examine_contents(start, changes)
        undeclared = [*undeclared_settings(changes, args, start)] if start else []
        refuse_undeclared(undeclared + contents.undeclared, changes.flags, args, start)
        self.digests.update({path: shard.digest for path, shard in contents.shards.items()})
        self.launch_id = on_first_rank(_new_id)
        history = history_of_launch(
            run=self.run_id,
            launch=self.launch_id,
            start=start,
            samples=state.consumed_train_samples,
            differences=[*changes.by_value(), *contents.differences, *_sudden_edit(run)],
            start_flags=run.start_flags,
            wandb=run.wandb,
        )
        setattr(args, HISTORY_KEY, history.to_dict())
        setattr(args, CONTENTS_KEY, contents.definition.contents())
        setattr(args, ORDER_KEY, contents.order and contents.order.to_dict())
        if changed := changes.in_words(Part.MODEL, Part.DATA, Part.OPTIMIZATION, Part.EXECUTION):
            self.say(f"changed since the save: {changed}")
        for note in contents.notes:
            self.say(note)

    def check_ranks_agree(self) -> None:
        """Refuse ranks that disagree. Nodes with different flags or folders would otherwise train anyway."""
        run = self.run
        source = run.start.folder.name if run.start else "random weights"
        description = f"{run.edit}, --dirgeo-log-interval {run.args.dirgeo_log_interval}, from {source}"
        description += f", with --dirgeo-qkv-path {run.args.dirgeo_qkv_path}"
        description += f", on a ramp {run.ramp}" if run.ramp else ""
        plans: list = [None] * dist.get_world_size()
        dist.all_gather_object(plans, (run.edit.to_dict(), description))
        for rank, plan in enumerate(plans):
            if plan != plans[0]:
                raise DirgeoError(
                    f"The ranks disagree. Rank 0 has {plans[0][1]}; rank {rank} has {plan[1]}.\n"
                    "Use the same flags and the same --load folder on every node."
                )


def _sudden_edit(run: RunPlan) -> list[Difference]:
    """Return the change of the edit, if it happens without a ramp. A ramp is recorded separately."""
    old = (run.start.edit or Edit(NONE)) if run.start else None
    if old is None or run.ramp or old == run.edit:
        return []
    return [Difference(EDIT, Part.MODEL, old.to_dict(), run.edit.to_dict())]


def _new_id() -> str:
    return secrets.token_hex(8)


def _check_files(folder: Path) -> None:
    try:
        check_shards(folder)
    except DirgeoError as error:
        raise DirgeoError(f"{error}\n{how_to_track(folder.parent, folder)}") from error
