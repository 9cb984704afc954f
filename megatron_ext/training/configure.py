"""Turn the command line into a checked run, before any rank connects or any memory is allocated."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron.core.config import set_experimental_flag
from megatron.core.models.hybrid.hybrid_layer_allocation import Symbols
from megatron.training.argument_utils import (
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import validate_args
from megatron.training.config import PretrainConfigContainer
from megatron.training.global_vars import rebuild_tokenizer, set_args, set_run_config

from ..checkpoints.guard import admit_edited_checkpoints
from ..checkpoints.history import start_flags_in
from ..checkpoints.origin import ORIGIN_KEY
from ..checkpoints.record import RAMP_KEY, record_in_arguments
from ..config_file import Entry
from ..errors import Refusal
from ..geometry.edit import NONE, Edit
from ..geometry.ramp import Ramp
from ..settings.hybrids import decoder_symbols, layer_pattern, layers_of_sites
from ..settings.setting import latent_betas
from .backend import accept_megatrons_spellings, local_attention_allowed, pick_backend
from .checks.contents import examine_contents
from .checks.data import check_data
from .checks.export import export_forecast
from .checks.saving import check_model_can_be_saved, check_outputs, check_saving
from .cluster.gpu_choice import choose_gpu
from .command_line import CommandLine, read_command_line
from .megatron_errors import as_users_mistake
from .model import NO_QUERY_NORM, ZERO_OUTPUT, model_config, put_edit, put_metadata
from .qkv_path import choose_qkv_path
from .resume.changes import Changes
from .resume.compatibility import check_checkpoint_fits, layout_note, optimizer_state_fits
from .resume.defaults import code_rules, note_on_taken, take_saved_settings
from .resume.descent import choose_wandb_run
from .resume.edit_plan import EditPlan, check_branch_flags, plan_edit
from .resume.loading import take_checkpoint_arguments
from .resume.lock import wait_for_folder
from .resume.save_folder import folder_rules, folders_written
from .resume.start import Start, find_start
from .rules import after_validation, before_validation
from .rules.declarations import needs_new_optimizer, refuse_undeclared, undeclared_settings
from .rules.ignored import ignored_rules
from .rules.report import Refusals
from .rules.schedule import schedule_rules
from .step.batch import allow_packing_in_a_pipeline
from .telemetry import check_telemetry
from .zero.config import plan_engine


@dataclass
class RunPlan:
    args: Namespace
    config: PretrainConfigContainer
    edit: Edit
    start: Start | None
    """`Preflight` replaces `start` and `changes` if the ranks find a later checkpoint."""
    changes: Changes
    engine: dict[str, Any] | None
    """DeepSpeed's settings; None where Megatron's own optimizer trains."""
    notes: list[str]
    """What was picked for the user, to be printed once. `Preflight` adds its own notes later."""
    warnings: list[str]
    ramp: Ramp | None
    """None unless a ramp is in progress. During a ramp, the scales of `edit` change with each step."""
    start_flags: dict[str, Any]
    wandb: tuple[str | None, str | None] | None
    """`start_flags` and `wandb` are stored in the run's history."""
    entries: list[Entry]
    kept_flags: list[str]
    """For config.yaml: `entries` are the given flags, and `kept_flags` got their values from a checkpoint."""
    family: str | None = None
    """The model family that the run will be exported as. Only the first rank computes it."""


def configure() -> RunPlan:
    """Read `sys.argv`, and register the arguments with Megatron.

    This replaces Megatron's `parse_and_validate_args`, which has no hook between parsing and validation.
    """
    line = read_command_line()
    with Refusals() as refusals:
        refusals.add(line.refusals)
        return _plan(line, refusals)


def _plan(line: CommandLine, refusals: Refusals) -> RunPlan:
    """Run the stages of configuration. Each stage relies on the arguments that the previous stage has set."""
    args, start_flags = line.args, start_flags_in(vars(line.args))
    with as_users_mistake():
        start, taken = _find_start(line, refusals)
        plan = _plan_edit(args, start, refusals)
    notes = [
        *line.notes,
        *([f"start: {start}"] if start else []),
        *note_on_taken(taken, line.flags),
        *plan.notes,
    ]
    _prepare_arguments(args, refusals)
    refusals.add(before_validation(args))
    config = None
    try:
        with as_users_mistake():
            engine = _complete_arguments(line, plan.edit, notes, refusals)
            changes = Changes.between(start, args, line.flags)
            notes += _settle_loading(args, start, changes)
            wandb = choose_wandb_run(args, start)
            config = _build_config(args, start, plan, refusals)
    finally:  # also where Megatron refuses the flags
        refusals.add(after_validation(args, plan.edit, config))
        if config is None and start:
            with refusals.going_on():
                typed = Changes.between(start, args, line.flags).of_typed_flags()
                refuse_undeclared([*undeclared_settings(typed, args, start)], line.flags, args, start)
    notes += choose_qkv_path(args, config)
    run = RunPlan(
        args=args,
        config=config,
        edit=plan.edit,
        start=start,
        changes=changes,
        engine=engine,
        notes=notes,
        warnings=line.warnings,
        ramp=plan.ramp if plan.is_ramping else None,
        start_flags=start_flags,
        wandb=wandb,
        entries=line.entries,
        kept_flags=[flag for name in taken for flag in line.flags.actions[name].option_strings],
    )
    _check(run, refusals)
    _check_declarations(run, refusals)
    if not refusals.messages:
        _describe(run, plan.ramp.end if plan.ramp else plan.edit)
    return run


def _find_start(line: CommandLine, refusals: Refusals) -> tuple[Start | None, dict[str, Any]]:
    """Find the checkpoint, and use its saved value for each setting that the user did not pass."""
    args = line.args
    with refusals.going_on():
        for folder in folders_written(args):
            wait_for_folder(folder, 60 * args.distributed_timeout_minutes)
    with refusals.going_on():
        check_branch_flags(args)
    refusals.add(folder_rules(args))
    start = find_start(args)
    admit_edited_checkpoints()
    if args.use_checkpoint_args:
        take_checkpoint_arguments(args, line.flags, start)
    args.dirgeo_chose_vocab_size = args.padded_vocab_size is not None
    if start is None:
        return None, {}
    refusals.add(code_rules(args, line.flags, start))
    return start, take_saved_settings(args, line.flags, start)


def _plan_edit(args: Namespace, start: Start | None, refusals: Refusals) -> EditPlan:
    """Record the edit in the arguments. If the edit is refused, the other checks continue with no edit."""
    plan = EditPlan(Edit(NONE))
    with refusals.going_on():
        plan = plan_edit(args, start)
    setattr(args, RAMP_KEY, plan.ramp and plan.ramp.to_dict())
    record_in_arguments(args, plan.edit)
    return plan


def _settle_loading(args: Namespace, start: Start | None, changes: Changes) -> list[str]:
    """Make Megatron load the starting checkpoint. Drop the optimizer's state only if this launch asks to."""
    if not (args.load or args.pretrained_checkpoint) and (start or args.non_persistent_ckpt_type == "local"):
        args.load = args.save
    if start is None or start.weights_only:
        return []
    if "no_load_rng" in start.repeats_flags and not getattr(start.arguments, "no_save_rng", None):
        args.no_load_rng = None
    is_declared = "optimizer" in changes.flags.declared
    if is_declared and "optimizer" in changes.differences:
        args.no_load_optim = True
    elif "no_load_optim" in start.repeats_flags and not (is_declared and _is_newly_declared(start)):
        is_needed = any(map(needs_new_optimizer, changes.differences.values()))
        if not is_needed and optimizer_state_fits(start, args):
            args.no_load_optim = None
            return [
                "an earlier launch has already applied --no-load-optim, so this one keeps the optimizer's "
                "state"
            ]
    return []


def _is_newly_declared(start: Start) -> bool:
    return "optimizer" not in (getattr(start.arguments, "dirgeo_change", None) or ())


def _prepare_arguments(args: Namespace, refusals: Refusals) -> None:
    """Derive the arguments that `before_validation` needs."""
    accept_megatrons_spellings(args)
    refusals.add(_follow_layer_pattern(args))
    vars(args).update(latent_betas(vars(args)))


def _complete_arguments(
    line: CommandLine, edit: Edit, notes: list[str], refusals: Refusals
) -> dict[str, Any] | None:
    """Pick the backend, let Megatron derive the other arguments, and register them.

    Return DeepSpeed's settings, or None if Megatron's own optimizer trains.
    """
    args = line.args
    choose_gpu(args)
    notes += pick_backend(args, edit)
    with local_attention_allowed(args):
        validate_args(args)
    refusals.add(ignored_rules(args, line.asked))
    line.warnings += line.unused_flags()
    with refusals.going_on():
        check_saving(args)
    allow_packing_in_a_pipeline(args)
    engine, engine_notes = plan_engine(args)
    notes += engine_notes
    set_args(args)
    if args.enable_experimental:
        set_experimental_flag(True)
    return engine


def _follow_layer_pattern(args: Namespace) -> list[Refusal]:
    """Derive arguments from a hybrid's layer pattern. Megatron does the same, but too late for our checks."""
    if not (pattern := layer_pattern(vars(args))):
        return []
    given, args.num_layers = args.num_layers, len(decoder_symbols(vars(args)))
    args.multi_latent_attention |= any(symbol in pattern for symbol in Symbols.MLA_ATTENTION)
    mixers = sum(symbol not in (Symbols.MLP, Symbols.MOE) for symbol in decoder_symbols(vars(args)))
    fault = f"--hybrid-layer-pattern has {args.num_layers} layers, and --num-layers asks for {given}"
    return [Refusal(given not in (None, args.num_layers, mixers), fault, "Drop --num-layers")]


def _build_config(
    args: Namespace, start: Start | None, plan: EditPlan, refusals: Refusals
) -> PretrainConfigContainer:
    """Make Megatron's config, with the edit and the records that every checkpoint will save."""
    model = model_config(args)
    if args.save or start:
        with refusals.going_on():
            check_model_can_be_saved(model)
    for name in (NO_QUERY_NORM, ZERO_OUTPUT):
        if getattr(args, name):
            put_metadata(model, name, True)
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
        run.notes.extend(layout_note(args, start))
    if args.dirgeo_log_interval:
        with refusals.going_on():
            run.notes.extend(check_telemetry(run.config))


def _check_declarations(run: RunPlan, refusals: Refusals) -> None:
    """Refuse the changes that are not declared.

    Normally the ranks connect first, and then share the work of reading the tokenizer and the shards. If the
    launch is refused before they connect, each rank reads these files alone. So one launch shows all errors.
    """
    args, start = run.args, run.start
    refusals.add(schedule_rules(args, start, run.changes, run.ramp, args.train_iters))
    undeclared = [*undeclared_settings(run.changes, args, start)] if start else []
    if undeclared or refusals.messages:
        # Any other error here is caused by the flags that were already refused.
        with suppress(Exception), refusals.going_on():
            set_run_config(run.config)
            run.config.finalize()
            rebuild_tokenizer(run.config, args)
            undeclared += examine_contents(start, run.changes, alone=True).undeclared
    with refusals.going_on():
        refuse_undeclared(undeclared, run.changes.flags, args, start)


def _describe(run: RunPlan, final_edit: Edit) -> None:
    """Add the notes on a hybrid's edited layers and on export. Call it only if nothing was refused."""
    args, start = run.args, run.start
    for site, layers in layers_of_sites(vars(args), run.edit).items():
        run.notes.append(f"hybrid: {site} acts in layers {','.join(map(str, layers))}")
    if args.rank == 0:
        run.family, line = export_forecast(args, run.config, final_edit, start.origin if start else None)
        run.notes.insert(0, line)
