"""Read Megatron's flags without importing Megatron, and list the flags whose values runs cannot share."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config_file import Entry, dashed, split_flags

SITE = "--dirgeo-site"
# Flag that the experiment sets for each run -> what to tell a user who passes it.
OWN_FLAGS = {
    **dict.fromkeys(
        ("--save", "--tensorboard-dir", "--dirgeo-record"), "Each run gets its own folder in --output"
    ),
    **dict.fromkeys(("--load", "--ckpt-step", "--dirgeo-change-edit"), "To branch a run, pass --branch-from"),
    "--wandb-run-id": "The runs cannot share one id",
}
# Other paths that Megatron writes to. If one is given, each run gets a folder in it, or a file beside it.
WRITTEN_FOLDERS = (
    *("--non-persistent-global-ckpt-dir", "--non-persistent-local-ckpt-dir", "--wandb-save-dir"),
    *("--config-logger-dir", "--moe-routing-trace-path", "--logits-save-directory", "--ckpt-convert-save"),
    *("--ckpt-pg-tensors-cache-path", "--rl-profile-dir", "--rl-rollout-bank-dir", "--data-cache-path"),
)
WRITTEN_FILES = (
    "--memory-snapshot-path",
    "--result-rejected-tracker-filename",
    "--flight-recorder-dump-path",
    "--triton-autotune-record-path",
)
# Under these, --data-cache-path holds an index that was built beforehand, and is only read.
PREBUILT_INDEX = ("--dataloader-fast-cache-load", "--dataloader-defer-npy-index-mmap")


@dataclass(frozen=True)
class Flags:
    words: Sequence[str]

    def _entries(self) -> list[tuple[str, Entry]]:
        return [(dashed(entry.flag), entry) for entry in split_flags(self.words)]

    def names(self) -> list[str]:
        return [name for name, _ in self._entries()]

    def __contains__(self, flag: str) -> bool:
        return self.values(flag) is not None

    def values(self, flag: str) -> list[str] | None:
        """Return what follows the last use of a flag, or None if it is not given."""
        return next((entry.values for name, entry in reversed(self._entries()) if name == flag), None)

    def value(self, flag: str) -> str | None:
        return next(iter(self.values(flag) or ()), None)

    def shown(self, flag: str) -> str:
        return f"no {flag}" if (values := self.values(flag)) is None else shlex.join([flag, *values])

    def number(self, flag: str) -> int:
        """Return a flag's value as an integer, or 0 if it has no integer value."""
        return int(text) if (text := self.value(flag) or "").isdecimal() else 0

    def without(self, *flags: str) -> list[str]:
        return [word for name, entry in self._entries() if name not in flags for word in entry.words]


def own_paths(given: Flags, folder: Path, unique: str) -> dict[str, Path]:
    """Return flag -> the path to use for the run in `folder`, so that runs do not write to the same place."""
    paths = {flag: Path(value, unique) for flag in WRITTEN_FOLDERS if (value := given.value(flag))}
    for flag in WRITTEN_FILES:
        if value := given.value(flag):
            paths[flag] = Path(value).parent / f"{unique}-{Path(value).name}"
    if "--record-memory-history" in given:  # it writes to the current folder by default
        paths.setdefault("--memory-snapshot-path", folder / "snapshot.pickle")
    if any(flag in given for flag in PREBUILT_INDEX):
        paths.pop("--data-cache-path", None)
        return paths
    return {"--data-cache-path": folder / "data-cache"} | paths
