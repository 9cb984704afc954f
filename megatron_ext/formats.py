"""Define the version of each stored format, and migrate older files to the current version.

To change a format, append a function to its `migrations`. That raises its version by one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .errors import DirgeoError

Stored = dict[str, Any]


@dataclass(frozen=True)
class Format:
    name: str
    migrations: tuple[Callable[[Stored], Stored], ...] = ()
    """The first turns version 1 into version 2, and so on."""

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def stamp(self, content: Mapping[str, Any]) -> Stored:
        """Return `content` under the format's name and current version."""
        return {"format": self.name, "version": self.version, **content}

    def upgrade(self, stored: Mapping[str, Any], source: object) -> Stored:
        """Migrate the content of `stored` to the current version. `source` is its name in error messages."""
        content = dict(stored)
        name, version = content.pop("format", self.name), content.pop("version")
        if name != self.name or version not in range(1, self.version + 1):
            is_newer = name == self.name and isinstance(version, int) and version > self.version
            remedy = "Upgrade dirgeo" if is_newer else "Check that it is the right file, and not damaged"
            raise DirgeoError(
                f"{source} has the format {name}, version {version!r}, but this release of dirgeo reads "
                f"only {self.name} up to version {self.version}. {remedy}."
            )
        for migrate in self.migrations[int(version) - 1 :]:
            content = migrate(content)
        return content


EDIT = Format("dirgeo-edit")
LAYER_EDITS = Format("dirgeo-layer-edits")
FOUND_POINTS = Format("dirgeo-edit-points")
FURTHER_TRAINING = Format("dirgeo-further-training")
MEGATRON_GPT = Format("dirgeo-megatron-gpt")
ORIGIN = Format(
    "dirgeo-origin", (lambda origin: origin | {"card": {}}, lambda origin: origin | {"context": None})
)
TRAINED_AS = Format("dirgeo-trained-as")
RAMP = Format("dirgeo-ramp")
DATA_ORDER = Format("dirgeo-data-order")
CONFIG = Format("dirgeo-config")
SUMMARY = Format("dirgeo-summary")
HISTORY = Format("dirgeo-history")
CONTENTS = Format("dirgeo-contents")
SAVE_FOLDER = Format("dirgeo-save-folder")
SHARD = Format("dirgeo-shard")
EXPERIMENT = Format(
    "dirgeo-ab",
    (
        lambda plan: plan | {"baseline": None, "runs": {}},
        # Version 3 has the options of the report, and one validation set. Earlier runs used Megatron's set.
        lambda plan: plan | {"validation_tokens": 0},
    ),
)
PROBE = Format("dirgeo-probe")
RUN_RECORD = Format("dirgeo-run-record")
EVALUATION = Format("dirgeo-evaluation")
QUALIFICATION = Format("dirgeo-qualify")
SWEEP_PROGRESS = Format("dirgeo-sweep-progress")
WRITTEN_FILES = Format("dirgeo-written-files")
REPORTS = {kind: Format(f"dirgeo-{kind}") for kind in ("comparison", "sweep", "profile", "compression")}
