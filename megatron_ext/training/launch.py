"""Configure a run, connect its ranks, and call `megatron.training.pretrain`."""

import os
import socket
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.training import get_run_config, pretrain, set_startup_timestamps
from megatron.training.callbacks import Callback
from megatron.training.datasets.providers import build_gpt_datasets, is_dataset_built_on_rank
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func

from .. import log
from ..errors import DirgeoError, summarize
from ..files import CANNOT_WRITE
from .checks.data import check_enough_samples, samples_to_build
from .checks.machine import infiniband
from .checks.preflight import Preflight
from .cluster import rendezvous
from .cluster.process_limits import allow_locked_memory
from .cluster.shutdown import Shutdown
from .configure import RunPlan, configure
from .first_validation import FirstValidation, begins_from_other_weights
from .megatron_errors import as_users_mistake
from .ramp import RampScales
from .recorder import Recorder
from .resume.data_position import lengthened
from .resume.save_folder import writes_checkpoints
from .saved_config import SavedConfig
from .step.forward import ForwardStep
from .step.vocabulary import check_ids_as_they_load
from .summaries import Summaries
from .telemetry import Telemetry
from .validation_set import fixed_validation, is_fixed, settle_validation
from .zero.masters import check_state_at_each_load

_built: dict[int | None, Any] = {}
"""The datasets of each virtual pipeline stage."""


def launch(started: float, callbacks: Sequence[Callback], notes: Sequence[str] = ()) -> None:
    """Train. `notes` say what was picked for the user before Megatron was imported."""
    set_startup_timestamps(program_start=started, main_entry=time.time())
    rendezvous.adopt_scheduler_ranks()
    run = configure()
    settle_validation(run.args, run.config, run.start)
    shutdown = Shutdown(run.args)
    for line in (f"edit: {run.edit}", *notes, *run.notes):
        log.info(line)
    for warning in run.warnings:
        log.warn(warning)
    allow_locked_memory()
    _warn_about_infiniband(run.args)
    set_run_config(run.config)
    if run.engine:
        from .zero.engine import use_engine

        use_engine(run.engine)
    train, store = rendezvous.connect(pretrain, run.args)
    check_ids_as_they_load()
    check_state_at_each_load()
    recorder, forward_step = Recorder(run, started), ForwardStep(build_loss_func(run.config))
    first = [FirstValidation(run, forward_step, _built, recorder)] if begins_from_other_weights(run) else []
    preflight = Preflight(run)
    with preflight, shutdown, recorder, as_users_mistake(lambda: shutdown.has_trained):
        train(
            run.config,
            _datasets,
            ModelType.encoder_or_decoder,
            forward_step,
            get_embedding_ranks=_embedding_ranks,
            store=store,
            # Shutdown is last: a user's callback that exits may do so on one rank alone.
            callbacks=[preflight, *_own_callbacks(run, recorder), *first, *callbacks, shutdown],
        )


def _warn_about_infiniband(args: Namespace) -> None:
    """Warn about InfiniBand in a multi-node job. One rank per node reports, since any node can be faulty."""
    if args.world_size > torch.cuda.device_count() and os.environ.get("LOCAL_RANK", "0") == "0":
        for finding in infiniband():
            if finding.remedy:
                fault = f"{finding.name} on {socket.gethostname()}: {finding.found}"
                log.warn(f"{fault}. {finding.remedy}", every_rank=True)


def _own_callbacks(run: RunPlan, recorder: Recorder) -> list[Callback]:
    interval, saves = run.args.dirgeo_log_interval, writes_checkpoints(run.args)
    optional = [
        SavedConfig(run.args, run.entries, run.kept_flags, run.start) if saves else None,
        RampScales(run.ramp) if run.ramp else None,
        Telemetry(interval, run.ramp, recorder.measured) if interval else None,
    ]
    return [Summaries(run), *filter(None, optional), recorder]


def _datasets(sample_counts: Sequence[int], vp_stage: int | None = None) -> Any:
    def built_on_rank(vp_stage: int | None, is_packed_sequence: bool) -> bool:
        # Middle stages need the documents' bounds too, which Megatron forgets for inter-document masking.
        packed = is_packed_sequence or get_run_config().data.has_cu_seqlens()
        return is_dataset_built_on_rank(vp_stage, packed)

    counts = samples_to_build(get_run_config(), sample_counts, is_fixed())
    try:
        training, validation, test = build_gpt_datasets(counts, vp_stage, built_on_rank=built_on_rank)
        datasets = lengthened(training), fixed_validation(validation), test
    except FileNotFoundError as error:
        raise DirgeoError(f"A data path points to a missing file: {summarize(error)}") from error
    except Exception as error:
        # Megatron raises a bare Exception from the OSError.
        if not (isinstance(cause := error.__cause__, OSError) and cause.errno in CANNOT_WRITE):
            raise
        raise DirgeoError(
            f"Megatron cannot keep its index of the data in {cause.filename}: the folder is not writable. "
            "Pass --data-cache-path with a folder that every node can read and write."
        ) from error
    check_enough_samples(get_run_config(), datasets, [counts[0], 0 if is_fixed() else counts[1], counts[2]])
    _built[vp_stage] = datasets
    return datasets


_datasets.is_distributed = True  # type: ignore[attr-defined]  # every rank calls it


def _embedding_ranks(pipeline_ranks: list[int]) -> list[int]:
    """The stages that hold the word embeddings, and so sum their gradients."""
    model = get_run_config().model
    ranks = {pipeline_ranks[0], *get_mtp_ranks(pipeline_ranks, model.transformer)}
    if model.share_embeddings_and_output_weights:
        ranks.add(pipeline_ranks[-1])
    return sorted(ranks)
