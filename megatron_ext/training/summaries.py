"""Write each checkpoint's own step, token count and edit into its run_config.yaml."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_train_state

from ..checkpoints.history import HISTORY_KEY, History
from ..checkpoints.locate import iteration_of
from ..checkpoints.record import METADATA_KEY, RAMP_KEY
from ..checkpoints.summary import FAMILY_KEY, PARENT_KEY, SUMMARY_KEY, Parent, Summary, parent_in
from ..compat.fixes.checkpoint_hooks import around_writing_the_config, before_saving
from ..compat.patching import patched
from ..geometry.ramp import Ramp
from ..redaction import redacted
from .cluster.agreement import on_first_rank
from .configure import RunPlan


class Summaries(Callback):
    def __init__(self, run: RunPlan) -> None:
        self.run = run
        self.samples: dict[int, int] = {}
        """The consumed samples at each saved step. An asynchronous save writes the file some steps later."""
        before_saving(self._note_samples)
        around_writing_the_config(self._with_summary)

    def on_setup_start(self, context: CallbackContext) -> None:
        args, start, parent = self.run.args, self.run.start, None
        if start and (start.is_own or (args.ckpt_convert_format and not start.weights_only)):
            parent = parent_in(vars(start.arguments) if start.arguments else {})
        elif start:
            parent = Parent(redacted(str(start.folder.absolute())), start.step, start.weights_only)
        setattr(args, PARENT_KEY, parent and list(parent))
        setattr(args, FAMILY_KEY, on_first_rank(lambda: self.run.family))

    def _note_samples(self, model: object) -> None:
        state = get_train_state()
        self.samples[state.iteration] = state.consumed_train_samples

    @contextmanager
    def _with_summary(self, path: Path) -> Iterator[None]:
        run, arguments, step = self.run, vars(self.run.args), iteration_of(path.parent)
        edit = run.ramp.edit_at(step) if run.ramp else run.edit
        samples = self.samples.get(step, get_train_state().consumed_train_samples)
        summary = Summary(
            step=step,
            tokens=History.from_dict(arguments[HISTORY_KEY]).tokens_at(samples, run.args.seq_length),
            edit=edit,
            ramp=arguments[RAMP_KEY] and Ramp.from_dict(arguments[RAMP_KEY]),
            parent=parent_in(arguments),
            family=arguments[FAMILY_KEY],
        )
        own = {SUMMARY_KEY: summary.to_dict()} | ({METADATA_KEY: edit.to_dict()} if summary.ramp else {})
        with patched(
            run.config.model, extra_checkpoint_metadata=run.config.model.extra_checkpoint_metadata | own
        ):
            yield
