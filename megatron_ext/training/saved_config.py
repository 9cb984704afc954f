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
from .resume.save_folder import is_same_path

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
"""These may not exist yet. Any other value is taken for a path if there is such a file or shard."""
_PURPOSE = "Pass it as --config to go on with this run, and add --save to repeat it. Each launch replaces it."


class SavedConfig(Callback):
    def __init__(self, args: Namespace, given: Sequence[Entry], kept: Collection[str]) -> None:
        """`kept` are the flags whose saved values the launch has taken from its checkpoint."""
        self.args, self.given, self.kept = args, given, {dashed(flag) for flag in kept}

    def on_train_step_start(self, context: CallbackContext) -> None:
        """At the first step, since a launch that trains nothing changes nothing about its run."""
        if self.given and self.args.rank == 0:
            self._write(Path(self.args.save, CONFIG_FILE))
        self.given = ()

    def _write(self, path: Path) -> None:
        if path.exists() and not is_written_by_dirgeo(path):
            log.info(f"{path} is your own, so this launch's flags are only in the run's record")
            return
        earlier: list[Entry] = []
        with suppress(DirgeoError):
            earlier = read_config(path)
        holding = self.kept if self.args.dirgeo_change_edit else self.kept | _OF_THE_EDIT
        entries = [entry for entry in earlier if entry.flag in holding]
        loads_itself = is_same_path(self.args.load, self.args.save)
        entries += [
            _from_any_folder(entry)
            for entry in self.given
            if entry.flag not in _OF_THE_LAUNCHER and not (entry.flag == "--load" and loads_itself)
        ]
        with staged(path, overwrite=True) as draft:
            draft.write_text(config_text(entries, _PURPOSE), encoding="utf-8")


def _from_any_folder(entry: Entry) -> Entry:
    def absolute(value: str) -> str:
        is_file = entry.flag.endswith(("path", "file", "model", "checkpoint", "config", "dir")) and (
            Path(value).exists() or Path(f"{value}.idx").exists()
        )
        return (
            str(Path(value).absolute()) if "://" not in value and (is_file or entry.flag in _PATHS) else value
        )

    return entry._replace(values=entry.values and [absolute(value) for value in entry.values])
