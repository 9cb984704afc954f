"""Turn the command line into a checked run, before any rank connects or any memory is taken."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from megatron.core.config import set_experimental_flag
from megatron.training.argument_utils import (
    gpt_config_from_args,
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import validate_args
from megatron.training.config import PretrainConfigContainer
from megatron.training.global_vars import set_args

from ..checkpoints.guard import admit_edited_checkpoints, guard_checkpoints
from ..checkpoints.origin import ORIGIN_KEY
from ..checkpoints.record import ARGUMENT, RAMP_KEY
from ..errors import DirgeoError, listed, refuse_all
from ..geometry.edit import Edit
from ..geometry.ramp import Ramp
from ..mcore.refusals import check_supported
from .backend import local_attention_allowed, pick_backend
from .checks.data import check_data
from .checks.export import export_forecast
from .checks.saving import check_model_can_be_saved, check_outputs, check_saving
from .command_line import CommandLine, read_command_line
from .megatron_errors import as_users_mistake
from .model import NO_QUERY_NORM, put_edit, put_metadata
from .resume.compatibility import check_checkpoint_fits, keep_saved_vocabulary
from .resume.edit_plan import follow_branch, plan_edit
from .resume.loading import take_checkpoint_arguments
from .resume.start import Start, find_start
from .step.batch import allow_packing_in_a_pipeline
from .telemetry import check_telemetry
from .zero.config import plan_engine
from .zero.flags import check_zero_flags


@dataclass(frozen=True)
class RunPlan:
    args: Namespace
    config: PretrainConfigContainer
    edit: Edit
    start: Start | None
    engine: dict[str, Any] | None
    """DeepSpeed's settings; None where Megatron's own optimizer trains."""
    notes: list[str]
    """What was picked for the user, to be printed once."""
    ramp: Ramp | None = None
    """None unless one is under way. The scales of `edit` then change with each step."""


def configure() -> RunPlan:
    """Read `sys.argv`, and register the arguments with Megatron.

    These are the steps of Megatron's `parse_and_validate_args`, which leaves no room between the two.
    """
    line = read_command_line()
    try:
        run = _plan(line)
    except DirgeoError as later:
        if not line.refusals:
            raise
        raise DirgeoError(f"{listed(line.refusals)}\nAnd with those left out: {later}") from later
    refuse_all(line.refusals)
    return run


def _plan(line: CommandLine) -> RunPlan:
    args, notes = line.args, line.notes
    check_zero_flags(args)
    follows_branch = follow_branch(args)
    start = find_start(args)
    admit_edited_checkpoints()
    with as_users_mistake():
        if args.use_checkpoint_args:
            take_checkpoint_arguments(args, start)
        args.dirgeo_chose_vocab_size = args.padded_vocab_size is not None
        keep_saved_vocabulary(args, start)
        plan = plan_edit(args, start, follows_branch)
        edit, stored_ramp = plan.edit, plan.ramp and plan.ramp.to_dict()
        notes += plan.notes
        setattr(args, RAMP_KEY, stored_ramp)
        setattr(args, ARGUMENT, edit.to_dict())
        guard_checkpoints(args, None if edit.is_none else edit)
        notes += pick_backend(args, edit)
        with local_attention_allowed(args):
            validate_args(args)
        notes += line.unused_flags() + check_saving(args)
        allow_packing_in_a_pipeline(args)
        engine, engine_notes = plan_engine(args)
        notes += engine_notes
        set_args(args)
        if args.enable_experimental:
            set_experimental_flag(True)
        model = gpt_config_from_args(args)
        check_supported(model.transformer, edit)
        if args.save or start:
            check_model_can_be_saved(model)
        if args.dirgeo_no_query_norm:
            put_metadata(model, NO_QUERY_NORM, True)
        if stored_ramp:
            put_metadata(model, RAMP_KEY, stored_ramp)
        if start and start.origin:
            put_metadata(model, ORIGIN_KEY, start.origin.to_dict())
        put_edit(model, edit)
        config = pretrain_cfg_container_from_args(args, model, data_cfg=gpt_data_config_from_args(args))
        config.validate()
    check_data(config)
    check_outputs(args)
    if start:
        check_checkpoint_fits(start, args, zero=engine is not None)
    if args.dirgeo_log_interval:
        notes += check_telemetry(config)
    if args.rank == 0:
        notes.insert(
            0,
            export_forecast(
                args, config, plan.ramp.end if plan.ramp else edit, start.origin if start else None
            ),
        )
    return RunPlan(args, config, edit, start, engine, notes, plan.ramp if plan.is_ramping else None)
