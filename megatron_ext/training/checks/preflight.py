"""Run the checks that need the ranks connected, before the first step."""

from pathlib import Path

import torch.distributed as dist
from megatron.training import print_rank_0
from megatron.training.callbacks import Callback, CallbackContext

from ...checkpoints.locate import how_to_track
from ...checkpoints.metadata import check_shards
from ...errors import DirgeoError
from ..configure import RunPlan
from ..resume.data_order import Shard
from ..resume.data_position import settle_order
from ..resume.loading import CheckedLoad
from ..resume.model_changes import model_changes
from .selfcheck import compare_with_reference
from .shards import check_shards_fit


class Preflight(Callback):
    def __init__(self, run: RunPlan) -> None:
        self.run = run
        self.shards: dict[str, Shard] = {}
        self.load = CheckedLoad(run.args, run.start, run.changes, self.say)
        self.load.install()

    def on_setup_start(self, context: CallbackContext) -> None:
        self.check_ranks_agree()
        self.check_checkpoint()
        self.shards = check_shards_fit(self.run.config)
        compare_with_reference(self.run.config, self.run.edit)

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The checkpoint has been loaded, and the datasets are built next."""
        self.report_changes()
        if note := settle_order(self.shards, self.run.start, self.load.saved_arguments):
            self.say(note)

    def say(self, note: str) -> None:
        self.run.notes.append(note)
        print_rank_0(f"dirgeo: {note}")

    def check_ranks_agree(self) -> None:
        """Nodes can be given different flags, or see different folders, and would train on regardless."""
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
                    "Give every node the same flags and the same --load folder."
                )

    def check_checkpoint(self) -> None:
        """One rank looks, since a large job's index is large, and all stop together."""
        if self.run.start is None:
            return
        fault = [_fault_in(self.run.start.folder) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(fault)
        if fault[0]:
            raise DirgeoError(
                f"{fault[0]}\n{how_to_track(self.run.start.folder.parent, self.run.start.folder)}"
            )

    def report_changes(self) -> None:
        run = self.run
        if run.start is None or run.start.arguments is None:
            return
        for change in model_changes(run.start.arguments, run.args, run.config.tokenizer.padded_vocab_size):
            self.say(f"WARNING: {change}")
        if not (run.start.finetune or run.start.is_release) and (changes := run.changes.to_training()):
            self.say(f"changed since the save: {changes}")


def _fault_in(folder: Path) -> str | None:
    try:
        check_shards(folder)
    except DirgeoError as error:
        return str(error)
    return None
