"""Write the launch's flags to config.yaml in --save, from which the run can be continued or repeated."""

from argparse import Namespace
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from megatron.training.callbacks import Callback, CallbackContext

from .. import log
from ..config_file import CONFIG_FILE, Entry, config_text, dashed, is_written_by_dirgeo, read_config
from ..edit_flags import FLAGS
from ..errors import DirgeoError
from ..files import staged
from .flags import PREFIX
from .resume.changes import CHANGE
from .resume.save_folder import is_same_path
from .resume.start import Start

_OF_THE_EDIT = {f"--{PREFIX}{name}" for name in (*FLAGS.values(), "ramp-out")}
_OF_THE_LAUNCHER = ("--local-rank", "--local_rank")
_PATHS = (
    "--save",
    "--load",
    "--tensorboard-dir",
    f"--{PREFIX}record",
    "--data-cache-path",
    "--wandb-save-dir",
)
"""Flags whose paths may not exist yet. Any other value counts as a path only if that file or shard exists."""
_DECLARATIONS = (CHANGE, "--override-opt-param-scheduler", "--override-opt_param-scheduler")
"""These flags are removed once a checkpoint has the change. Otherwise they would hide a later change."""
_OF_THE_START = {"--load", "--ckpt-step", "--pretrained-checkpoint", "--finetune"}
_PURPOSE = (
    "Pass this file as --config to continue the run. To repeat the run from the start, also pass a new "
    "--save. Each launch replaces this file."
)


class SavedConfig(Callback):
    def __init__(
        self, args: Namespace, given: Sequence[Entry], kept: Collection[str], start: Start | None
    ) -> None:
        """`kept` are the flags whose saved values the launch has taken from its checkpoint."""
        self.args, self.given, self.kept = args, given, {dashed(flag) for flag in kept}
        if start and not (start.is_own or start.weights_only or args.ckpt_step) and start.step:
            self.given = [*given, Entry("--ckpt-step", [str(start.step)])]  # the parent may keep training
        self.path = Path(args.save, CONFIG_FILE)
        self.written: list[Entry] = []

    def on_train_step_start(self, context: CallbackContext) -> None:
        """Write the file at the first step. A launch that trains no step must not change its run."""
        if self.given and self.args.rank == 0:
            self._write(self._entries())
        self.given = ()

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        lasting = [entry for entry in self.written if entry.flag not in _DECLARATIONS]
        if lasting != self.written:
            self._write(lasting)

    def _entries(self) -> list[Entry]:
        earlier: list[Entry] = []
        with suppress(DirgeoError):
            earlier = read_config(self.path)
        holding = self.kept | _OF_THE_START | (set() if self.args.dirgeo_change_edit else _OF_THE_EDIT)
        loads_itself = is_same_path(self.args.load, self.args.save)
        left_out = {*_OF_THE_LAUNCHER, CHANGE, *(("--load", "--ckpt-step") if loads_itself else ())}
        return [
            *(entry for entry in earlier if entry.flag in holding),
            *(_from_any_folder(entry) for entry in self.given if entry.flag not in left_out),
            Entry(CHANGE, self.args.dirgeo_change or None),
        ]

    def _write(self, entries: list[Entry]) -> None:
        if self.path.exists() and not is_written_by_dirgeo(self.path):
            log.info(
                f"{self.path} was written or edited by you, so it is not replaced. The flags of this launch "
                "are not saved in that file, but they are in the run's record (by default, the folder "
                "dirgeo-record)"
            )
            return
        with staged(self.path, overwrite=True) as draft:
            draft.write_text(config_text(entries, _PURPOSE), encoding="utf-8")
        self.written = [entry for entry in entries if entry.values is not None]


def _from_any_folder(entry: Entry) -> Entry:
    def absolute(value: str) -> str:
        is_file = entry.flag.endswith(("path", "file", "model", "checkpoint", "config", "dir")) and (
            Path(value).exists() or Path(f"{value}.idx").exists()
        )
        return (
            str(Path(value).absolute()) if "://" not in value and (is_file or entry.flag in _PATHS) else value
        )

    return entry._replace(values=entry.values and [absolute(value) for value in entry.values])
