"""Keep the run's record from Megatron's loop, without ever waiting for the GPU between two steps."""

import resource
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from megatron.core import rerun_state_machine as rerun
from megatron.core.utils import unwrap_model
from megatron.training import get_tensorboard_writer
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_train_state
from megatron.training.training import num_floating_point_operations

from .. import __version__, log
from ..checkpoints.history import HISTORY_KEY, History
from ..checkpoints.record import RAMP_KEY
from ..compat.fixes.reporting import name_divergence, on_each_validation
from ..geometry.ramp import scales_of
from ..redaction import redacted
from ..run_record import (
    RECORD,
    TRAINING_LOSS,
    VALIDATION_LOSS,
    Ending,
    RecordWriter,
    record_fault,
    stored_number,
)
from ..versions import version_of
from .cluster.hardware import survey_hardware
from .configure import RunPlan
from .zero.config_file import ConfigFile


def record_folder(args: Any) -> Path | None:
    """Return --dirgeo-record, or else a folder in --tensorboard-dir or --save."""
    if args.dirgeo_record:
        return Path(args.dirgeo_record)
    homes = (args.tensorboard_dir, None if args.skip_train else args.save)
    return next((Path(home, RECORD) for home in homes if home and "://" not in home), None)


class _HostEvent:
    """Replaces `torch.cuda.Event` when the run is on a CPU."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end.time - self.time)


@dataclass
class _Step:
    """A step whose numbers may still be on their way from the GPU."""

    number: int
    loss: torch.Tensor
    grad_norm: torch.Tensor | float | None
    began: Any
    ended: Any
    tokens: int | None = None


class Recorder(Callback):
    """Writes the run's record. Use it as a context manager around `pretrain`, and also pass it as a callback.

    The last rank writes, since it has the losses.
    """

    def __init__(self, run: RunPlan, started: float) -> None:
        self.run, self.started, self.folder = run, started, record_folder(run.args)
        self.writer: RecordWriter | None = None
        self.waiting: deque[_Step] = deque()
        self.validation_sets_done = 0
        self.diverted: dict[str, float] | None = None
        self.on_gpu = False
        self.warnings_written = 0
        name_divergence()
        on_each_validation(self._validated)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if (ending := _ending(error)) is None:
            # A GPU that has failed may never answer, so the pending steps are not written.
            if self.folder and error:
                record_fault(self.folder, self.started, error)
        elif self.writer:
            self._write_steps()
            self._write_warnings()
            self.writer.write(ending=ending[0], cause=ending[1], time=time.time())
            self.writer.sync()

    def on_setup_start(self, context: CallbackContext) -> None:
        args = self.run.args
        hardware = survey_hardware(args)
        self.writer, self.waiting = None, deque()  # --inprocess-restart comes here again, as a new launch
        self.on_gpu = torch.empty(0, device=torch.cuda.current_device()).device.type == "cuda"
        if self.folder and args.rank == args.world_size - 1:
            versions = {"dirgeo": __version__} | {x: version_of(x) for x in ("megatron-core", "torch")}
            versions["dirgeo-commit"] = _own_commit()
            self.writer = RecordWriter(
                self.folder, hardware=hardware, versions=versions, event_file=_event_file(args)
            )

    def on_train_start(self, context: CallbackContext) -> None:
        if not self.writer:
            return
        run, start = self.run, self.run.start
        ramp, length = getattr(run.args, RAMP_KEY), run.args.seq_length
        source = start and {
            "checkpoint": str(start.folder.absolute()),
            "weights_only": start.finetune,
            "edit": start.edit and start.edit.to_dict(),
        }
        self.history = History.from_dict(getattr(run.args, HISTORY_KEY))
        self.writer.write(
            launch=self.history.launch,
            resumed=self.history.resumed,
            step=context.train_state.iteration,
            tokens=self._tokens(),
            last_step=run.config.train.train_iters,
            edit=ramp["end"] if ramp else run.edit.to_dict(),
            ramp=ramp,
            notes=redacted(run.notes),
            started_from=source,
            deepspeed_config=redacted(_deepspeed_content(run.args)),
            parameters=_count_parameters(context.model, run.args),
            flops_per_token=num_floating_point_operations(run.config.model, 1, sequence_length=length)
            / length,
            settings=redacted(_plain(vars(run.args))),
        )
        self._write_warnings()

    def on_train_step_start(self, context: CallbackContext) -> None:
        if self.writer:
            self._write_steps()
            self.began = self._event()

    def on_train_step_end(self, context: CallbackContext) -> None:
        # There is no loss if Megatron abandons a step.
        if self.writer and TRAINING_LOSS in context.loss_dict:
            loss, norm = (
                x.detach().to("cpu", non_blocking=True, copy=True) if torch.is_tensor(x) else x
                for x in (context.loss_dict[TRAINING_LOSS], context.grad_norm)
            )
            step = context.train_state.iteration + 1
            self.waiting.append(_Step(step, loss, norm, self.began, self._event()))

    def on_log(self, context: CallbackContext) -> None:
        self._write_steps()

    def on_eval_start(self, context: CallbackContext) -> None:
        self.validation_sets_done = 0

    def on_eval_end(self, context: CallbackContext) -> None:
        """Flush TensorBoard before the next checkpoint is saved, since a resume repeats no validation."""
        if board := get_tensorboard_writer():
            board.flush()

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        self.on_eval_end(context)
        if self.writer:
            self._write_steps()
            self._write_warnings()
            self.writer.write(peak_memory=self._peak_memory())
            self.writer.sync()

    def on_train_end(self, context: CallbackContext) -> None:
        if not self.folder:
            return
        peak = torch.tensor([self._peak_memory()], device=torch.cuda.current_device())
        torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
        if self.writer:
            self.writer.write(peak_memory=int(peak))

    def measured(self, step: int, values: Mapping[str, float]) -> None:
        """Add a point to each of these curves."""
        if self.writer:
            self.writer.write(step=step, measured={tag: stored_number(x) for tag, x in values.items()})

    @contextmanager
    def validating_aside(self) -> Iterator[dict[str, float]]:
        """Yield a dict that collects the validation losses inside the block, instead of the loss curve."""
        self.diverted, self.validation_sets_done = {}, 0
        yield self.diverted
        self.diverted = None

    def began_with(self, losses: Mapping[str, float]) -> None:
        if self.writer:
            self.writer.write(first_losses={tag: stored_number(x) for tag, x in losses.items()})

    def _validated(self, losses: Mapping[str, torch.Tensor]) -> None:
        validation, index = self.run.config.validation, self.validation_sets_done
        self.validation_sets_done += 1
        if TRAINING_LOSS not in losses or validation.skip_train:
            return
        names = validation.validation_set_names
        tag = VALIDATION_LOSS + f"-{names[index] if names else index}" * validation.multiple_validation_sets
        loss = float(losses[TRAINING_LOSS])
        self._write_steps()
        if self.diverted is not None:
            self.diverted[tag] = loss
        else:
            self.measured(get_train_state().iteration, {tag: loss})

    def _write_warnings(self) -> None:
        if self.writer and (new := log.warnings_so_far()[self.warnings_written :]):
            self.writer.write(warnings=new)
            self.warnings_written += len(new)

    def _write_steps(self) -> None:
        """Write the steps whose numbers have arrived. Megatron counts a step's samples after its end."""
        if not (self.writer and self.waiting):
            return
        if self.waiting[-1].tokens is None:
            self.waiting[-1].tokens = self._tokens()
        while self.waiting and self.waiting[0].ended.query():
            step = self.waiting.popleft()
            edit = self.run.ramp.edit_at(step.number) if self.run.ramp else self.run.edit
            self.writer.write(
                step=step.number,
                tokens=step.tokens,
                loss=stored_number(float(step.loss)),
                grad_norm=None if step.grad_norm is None else stored_number(float(step.grad_norm)),
                seconds=round(step.began.elapsed_time(step.ended) / 1000, 6),
                scales=scales_of(edit),
            )

    def _event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self.on_gpu else _HostEvent()
        event.record()
        return event

    def _tokens(self) -> int:
        return self.history.tokens_at(get_train_state().consumed_train_samples, self.run.args.seq_length)

    def _peak_memory(self) -> int:
        if self.on_gpu:
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _ending(error: BaseException | None) -> tuple[Ending, str] | None:
    """Return how the run ended on all ranks. Return None for an error, which may occur on one rank only."""
    if error is None:
        return Ending.FINISHED, ""
    if not isinstance(error, SystemExit):
        return None
    if not error.code:
        return Ending.STOPPED, "It was asked to stop, or reached a limit on its time or steps."
    if error.code not in (
        rerun.EXIT_CODE_RESUME_TO_DISAMBIGUATE,
        rerun.EXIT_CODE_FAILED_ON_RESULT_VALIDATION,
    ):
        return None
    found = f"Step {get_train_state().iteration + 1} gave a NaN or an infinity"
    if rerun.get_rerun_state_machine().state is rerun.RerunState.RERUNNING_IN_PLACE:
        return Ending.TRANSIENT_FAULT, (
            f"{found}. When the step was repeated, the value was finite. A GPU may be faulty."
        )
    return Ending.DIVERGED, f"{found}. It did so again when the step was repeated."


def _own_commit() -> str | None:
    """Return the commit of the checkout that dirgeo runs from, with -dirty after it if files have changed."""
    checkout = Path(__file__).parents[2]
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        if (checkout / ".git").exists():
            return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10).strip()
    return None


def _deepspeed_content(args: Any) -> dict[str, Any] | None:
    is_used = args.deepspeed and args.deepspeed_config
    return ConfigFile(Path(args.deepspeed_config)).content if is_used else None


def _event_file(args: Any) -> str | None:
    """Return the name of the file that TensorBoard's writer has just opened."""
    files = Path(args.tensorboard_dir).glob("*tfevents*") if get_tensorboard_writer() else ()
    newest = max(files, key=lambda path: path.stat().st_mtime_ns, default=None)
    return newest.name if newest else None


def _count_parameters(chunks: list[Any], args: Any) -> int | None:
    """Count the parameters, or return None if the model is split. ZeRO-3 keeps full sizes in `ds_numel`."""
    splits = (
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.expert_model_parallel_size,
    )
    if max(splits) > 1:
        return None
    return sum(
        getattr(x, "ds_numel", x.numel()) for chunk in unwrap_model(chunks) for x in chunk.parameters()
    )


def _plain(value: Any) -> Any:
    """Return JSON's own types as they are, and anything else as Megatron logs it."""
    if isinstance(value, float):
        return stored_number(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return value if value is None or type(value) in (str, int, bool) else str(value)
