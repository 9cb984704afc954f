"""Turn the command line into a checked run, before any rank connects or any memory is taken."""

from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from megatron.core.config import set_experimental_flag
from megatron.core.models.hybrid.hybrid_layer_allocation import Symbols
from megatron.training.argument_utils import (
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import validate_args
from megatron.training.config import PretrainConfigContainer
from megatron.training.global_vars import set_args

from ..checkpoints.guard import admit_edited_checkpoints
from ..checkpoints.origin import ORIGIN_KEY
from ..checkpoints.record import RAMP_KEY, record_in_arguments
from ..geometry.edit import Edit
from ..geometry.ramp import Ramp
from ..settings.hybrids import decoder_symbols, layer_pattern, layers_of_sites
from ..settings.setting import latent_betas
from .backend import accept_megatrons_spellings, local_attention_allowed, pick_backend
from .checks.data import check_data
from .checks.export import export_forecast
from .checks.saving import check_model_can_be_saved, check_outputs, check_saving
from .cluster.gpu_choice import choose_gpu
from .command_line import CommandLine, read_command_line
from .megatron_errors import as_users_mistake
from .model import NO_QUERY_NORM, model_config, put_edit, put_metadata
from .qkv_path import choose_qkv_path
from .resume.compatibility import check_checkpoint_fits, keep_saved_vocabulary, layout_note
from .resume.data_order import ORDER_KEY
from .resume.edit_plan import EditPlan, follow_branch, plan_edit
from .resume.loading import take_checkpoint_arguments
from .resume.model_changes import Changes
from .resume.start import Start, check_save_folder, find_start, start_notes
from .rules import after_validation, before_validation
from .rules.report import Refusals
from .step.batch import allow_packing_in_a_pipeline
from .telemetry import check_telemetry
from .zero.config import plan_engine


@dataclass(frozen=True)
class RunPlan:
    args: Namespace
    config: PretrainConfigContainer
    edit: Edit
    start: Start | None
    engine: dict[str, Any] | None
    """DeepSpeed's settings; None where Megatron's own optimizer trains."""
    notes: list[str]
    """What was picked for the user, to be printed once. `Preflight` adds what it says after the load."""
    ramp: Ramp | None = None
    """None unless one is under way. The scales of `edit` then change with each step."""
    changes: Changes = field(default_factory=lambda: Changes({}))
    """The flags that differ from those of `start`."""


def configure() -> RunPlan:
    """Read `sys.argv`, and register the arguments with Megatron.

    These are the steps of Megatron's `parse_and_validate_args`, which leaves no room between the two.
    """
    line = read_command_line()
    with Refusals() as refusals:
        refusals.add(line.refusals)
        return _plan(line, refusals)


def _plan(line: CommandLine, refusals: Refusals) -> RunPlan:
    """Go through the stages. Each relies on what the one before it has put into the arguments."""
    args = line.args
    with as_users_mistake():
        start, plan = _find_start_and_edit(args)
    notes = [*line.notes, *(start_notes(start, args) if start else ()), *plan.notes]
    notes += _prepare_arguments(args)
    refusals.add(before_validation(args))
    config = None
    try:
        with as_users_mistake():
            engine = _complete_arguments(line, plan.edit, notes, refusals)
            config = _build_config(args, start, plan, refusals)
    finally:  # also where Megatron refuses the flags
        refusals.add(after_validation(args, plan.edit, config))
    notes += choose_qkv_path(args, config)
    changes = Changes.between(start.arguments if start else None, args, line.actions, line.changed)
    run = RunPlan(
        args, config, plan.edit, start, engine, notes, plan.ramp if plan.is_ramping else None, changes
    )
    _check(run, refusals)
    if not refusals.messages:
        _describe(run, plan.ramp.end if plan.ramp else plan.edit)
    return run


def _find_start_and_edit(args: Namespace) -> tuple[Start | None, EditPlan]:
    """Find the checkpoint, take from it what the run inherits, and record the edit in the arguments."""
    follows_branch = follow_branch(args)
    start = find_start(args)
    admit_edited_checkpoints()
    if args.use_checkpoint_args:
        take_checkpoint_arguments(args, start)
    args.dirgeo_chose_vocab_size = args.padded_vocab_size is not None
    keep_saved_vocabulary(args, start)
    # --ckpt-convert-format saves before any data is built.
    setattr(
        args, ORDER_KEY, getattr(start.arguments, ORDER_KEY, None) if start and not start.finetune else None
    )
    plan = plan_edit(args, start, follows_branch)
    setattr(args, RAMP_KEY, plan.ramp and plan.ramp.to_dict())
    record_in_arguments(args, plan.edit)
    return start, plan


def _prepare_arguments(args: Namespace) -> list[str]:
    """Derive what the rules read before Megatron's validation."""
    accept_megatrons_spellings(args)
    notes = _follow_layer_pattern(args)
    vars(args).update(latent_betas(vars(args)))
    return notes


def _complete_arguments(
    line: CommandLine, edit: Edit, notes: list[str], refusals: Refusals
) -> dict[str, Any] | None:
    """Pick the backend, let Megatron derive the rest, and register the arguments. Return the engine's."""
    args = line.args
    choose_gpu(args)
    notes += pick_backend(args, edit)
    with local_attention_allowed(args):
        validate_args(args)
    notes += line.unused_flags()
    with refusals.going_on():
        notes += check_saving(args)
    allow_packing_in_a_pipeline(args)
    engine, engine_notes = plan_engine(args)
    notes += engine_notes
    set_args(args)
    if args.enable_experimental:
        set_experimental_flag(True)
    return engine


def _follow_layer_pattern(args: Namespace) -> list[str]:
    """Derive what Megatron does from a hybrid's pattern, but before our checks read it."""
    if not (pattern := layer_pattern(vars(args))):
        return []
    given, args.num_layers = args.num_layers, len(decoder_symbols(vars(args)))
    args.multi_latent_attention |= any(symbol in pattern for symbol in Symbols.MLA_ATTENTION)
    if given in (None, args.num_layers):
        return []
    return [f"--num-layers has no effect: --hybrid-layer-pattern has {args.num_layers} layers"]


def _build_config(
    args: Namespace, start: Start | None, plan: EditPlan, refusals: Refusals
) -> PretrainConfigContainer:
    """Make Megatron's config, with the edit and the records that every checkpoint will save."""
    model = model_config(args)
    if args.save or start:
        with refusals.going_on():
            check_model_can_be_saved(model)
    if args.dirgeo_no_query_norm:
        put_metadata(model, NO_QUERY_NORM, True)
    if plan.ramp:
        put_metadata(model, RAMP_KEY, plan.ramp.to_dict())
    if start and start.origin:
        put_metadata(model, ORIGIN_KEY, start.origin.to_dict())
    put_edit(model, plan.edit)
    config = pretrain_cfg_container_from_args(args, model, data_cfg=gpt_data_config_from_args(args))
    config.validate()
    return config


def _check(run: RunPlan, refusals: Refusals) -> None:
    """Refuse what would fail late. These checks change nothing but the notes."""
    args, start = run.args, run.start
    with refusals.going_on():
        check_data(run.config)
    with refusals.going_on():
        check_outputs(args)
    if start:
        with refusals.going_on():
            check_checkpoint_fits(start, args, zero=run.engine is not None)
    with refusals.going_on():
        run.notes.extend([*check_save_folder(start, run.edit, args), *layout_note(args, start)])
    if args.dirgeo_log_interval:
        with refusals.going_on():
            run.notes.extend(check_telemetry(run.config))


def _describe(run: RunPlan, final_edit: Edit) -> None:
    """Add the notes that only a run which is not refused can give."""
    args, start = run.args, run.start
    for site, layers in layers_of_sites(vars(args), run.edit).items():
        run.notes.append(f"hybrid: {site} acts in layers {','.join(map(str, layers))}")
    if args.rank == 0:
        run.notes.insert(0, export_forecast(args, run.config, final_edit, start.origin if start else None))
