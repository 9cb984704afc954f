"""Read and write the file that says which run a --save folder belongs to."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ..config_file import OWNER_FILE
from ..files import staged
from ..formats import SAVE_FOLDER


@dataclass(frozen=True)
class Owner:
    """Links --save to the run's checkpoints in other folders, even while --save itself has no checkpoint."""

    run: str
    non_persistent: str | None
    """The run's --non-persistent-global-ckpt-dir."""

    @classmethod
    def of(cls, root: Path) -> "Owner | None":
        path = root / OWNER_FILE
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError):
            return None
        return cls(**SAVE_FOLDER.upgrade(stored, path))

    def write(self, root: Path) -> None:
        if self != Owner.of(root):
            with staged(root / OWNER_FILE, overwrite=True) as draft:
                draft.write_text(json.dumps(SAVE_FOLDER.stamp(asdict(self))) + "\n")
