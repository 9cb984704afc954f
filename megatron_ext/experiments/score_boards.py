"""Send the scores of checkpoints to their run's TensorBoard and Weights & Biases.

In both, the scores are a separate series beside the run's series. Two writers of one series would disturb a
run that is still training.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..analysis.curves import EVENT_FILES
from ..analysis.evaluation import Evaluation
from ..analysis.evaluation.results import Row
from ..digests import digest_of
from ..errors import DirgeoError, explaining
from .checkpoint_scores import SavedRun
from .folder import TENSORBOARD

SCORES = "scores"

type Send = Callable[[Row, dict[str, float]], None]
type Board = Callable[[SavedRun, str, ExitStack], tuple[Send, str]]
"""Takes a run and a digest of the tasks, and opens a board. Returns a sender and where the scores go."""


class Boards(ExitStack):
    """Sends each row once to each board. Closing this object closes the boards."""

    def __init__(self, boards: list[Board], report: Callable[[str], None]) -> None:
        super().__init__()
        self._boards, self._report = boards, report
        self._open: dict[str, list[Send]] = {}
        self._sent: set[tuple[str, str | None]] = set()

    def send(self, evaluation: Evaluation, runs: list[SavedRun]) -> None:
        for run in runs:
            for row in evaluation.rows:
                if row.run_id == run.id and (run.id, row.model_digest) not in self._sent:
                    self._sent.add((run.id, row.model_digest))
                    values = {f"{SCORES}/{x}": evaluation.score(row, x).value for x in evaluation.names}
                    for send in self._senders(run, str(row.tasks_digest)):
                        send(row, values)

    def _senders(self, run: SavedRun, tasks: str) -> list[Send]:
        if run.id not in self._open:
            opened = [board(run, tasks, self) for board in self._boards]
            for _, place in opened:
                self._report(f"The scores of {run.name} go to {place}.")
            self._open[run.id] = [send for send, _ in opened]
        return self._open[run.id]


def tensorboard(run: SavedRun, tasks: str, closing: ExitStack) -> tuple[Send, str]:
    from torch.utils.tensorboard import SummaryWriter

    # In a copied run, the saved path points to the original. So a folder inside the run comes first.
    homes = [Path(run.name, TENSORBOARD), *map(Path, filter(None, [run.arguments.get("tensorboard_dir")]))]
    folder = next((home for home in homes if any(home.glob(EVENT_FILES))), homes[0]) / SCORES
    suffix = f".dirgeo-{tasks[:8]}"
    for earlier in folder.glob(f"*{suffix}"):  # all rows are sent again
        earlier.unlink()
    writer = closing.enter_context(SummaryWriter(folder, filename_suffix=suffix))

    def send(row: Row, values: dict[str, float]) -> None:
        for tag, value in values.items():
            writer.add_scalar(tag, value, row.step)
        writer.flush()

    return send, str(folder)


def check_wandb(run: SavedRun) -> None:
    if not run.arguments.get("wandb_project"):
        raise DirgeoError(f"{run.name} was trained without --wandb-project. Drop --wandb.")


def wandb(run: SavedRun, tasks: str, closing: ExitStack) -> tuple[Send, str]:
    import wandb

    check_wandb(run)
    name = f"{run.arguments.get('wandb_exp_name') or Path(run.name).resolve().name}-{SCORES}"
    with explaining("Cannot open Weights & Biases", "The scores are saved. Repeat the command to send them."):
        board: Any = wandb.init(
            project=run.arguments["wandb_project"],
            entity=run.arguments.get("wandb_entity"),
            name=name,
            id=digest_of([run.id, tasks]),
            job_type="eval",
            dir=run.name,
            resume="allow",
            reinit="create_new",
            # By default it would upload this command's arguments and its output, which may hold a secret.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, x_disable_stats=True),
        )
    closing.callback(board.finish)
    board.define_metric(f"{SCORES}/*", step_metric="iteration")

    def send(row: Row, values: dict[str, float]) -> None:
        if row.model_digest not in (sent := board.config.get("checkpoints", [])):  # by an earlier command
            board.log({"iteration": row.step, "tokens": row.tokens, **values})
            board.config.update({"checkpoints": [*sent, row.model_digest]}, allow_val_change=True)

    return send, f"{name} in Weights & Biases"
