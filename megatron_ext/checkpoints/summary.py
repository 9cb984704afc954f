"""Sum up a checkpoint in the few facts that a person asks for, in a form that needs no torch to read.

A checkpoint has its summary in run_config.yaml, and an export has it in a file of its own.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import explaining
from ..formats import SUMMARY
from ..geometry.edit import NONE, Edit
from ..geometry.ramp import Ramp
from .run_config import read_run_config, stored_metadata

SUMMARY_KEY, SUMMARY_FILE = "dirgeo_summary", "dirgeo_summary.json"
PARENT_KEY, FAMILY_KEY = "dirgeo_parent", "dirgeo_family"
"""Two of the launch's arguments."""


class Parent(NamedTuple):
    """What a run began from."""

    source: str | None
    """A checkpoint's path at that time, or the name of an imported model."""
    step: int | None = None
    weights_only: bool | None = None


@dataclass(frozen=True)
class Summary:
    step: int | None = None
    tokens: int | None = None
    edit: Edit | None = None
    """The edit of that step."""
    ramp: Ramp | None = None
    parent: Parent | None = None
    family: str | None = None
    """The Hugging Face family that the checkpoint is exported as."""

    def facts(self) -> dict[str, Any]:
        return {
            **vars(self),
            "edit": self.edit and self.edit.to_dict(),
            "ramp": self.ramp and self.ramp.to_dict(),
            "parent": self.parent and self.parent._asdict(),
        }

    def to_dict(self) -> dict[str, Any]:
        return SUMMARY.stamp(self.facts())

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], source: object) -> "Summary":
        facts = SUMMARY.upgrade(stored, source)
        edit, ramp, parent = (facts.pop(name) for name in ("edit", "ramp", "parent"))
        return cls(
            edit=edit and Edit.from_dict(edit),
            ramp=ramp and Ramp.from_dict(ramp),
            parent=parent and Parent(**parent),
            **facts,
        )

    def write(self, export: Path) -> None:
        """Write the summary into an export. Omit local paths, because an export is often published."""
        parent = (
            self.parent and self.parent._replace(source=None)
            if self.parent and self.parent.step
            else self.parent
        )
        (export / SUMMARY_FILE).write_text(
            json.dumps(replace(self, parent=parent).to_dict(), indent=2) + "\n"
        )

    @classmethod
    def of_export(cls, export: Path) -> "Summary | None":
        if not (path := export / SUMMARY_FILE).exists():
            return None
        with explaining(f"{path} is damaged", "Delete it.", (ValueError, LookupError, TypeError)):
            return cls.from_dict(json.loads(path.read_bytes()), path)


def summary_of(folder: Path) -> Summary:
    """Return the summary of an iteration folder. Without a stored summary, the family is unknown."""
    run_config = read_run_config(folder)
    if stored := stored_metadata(run_config, SUMMARY_KEY):
        return Summary.from_dict(stored, folder)
    # These import torch.
    from .locate import step_of, tokens_of
    from .metadata import saved_arguments
    from .origin import recorded_origin
    from .record import recorded_edit, recorded_ramp

    saved = saved_arguments(folder)
    origin = recorded_origin(run_config, lambda: saved)
    base_model = origin and origin.card.get("base_model")
    return Summary(
        step=step_of(folder),
        tokens=tokens_of(folder),
        edit=recorded_edit(folder, run_config, lambda: saved) or Edit(NONE),
        ramp=recorded_ramp(run_config, lambda: saved),
        parent=parent_in(vars(saved) if saved else {})
        or (Parent(base_model, None, True) if base_model else None),
    )


def parent_in(arguments: Mapping[str, Any]) -> Parent | None:
    """Return the parent from a launch's arguments. Earlier releases saved only the flags that chose it."""
    if PARENT_KEY in arguments:
        return Parent(*arguments[PARENT_KEY]) if arguments[PARENT_KEY] else None
    load = arguments.get("load") if arguments.get("load") != arguments.get("save") else None
    if source := arguments.get("dirgeo_trunk") or load:
        return Parent(source, arguments.get("ckpt_step"), bool(arguments.get("finetune")))
    pretrained = arguments.get("pretrained_checkpoint")
    return Parent(pretrained, arguments.get("ckpt_step"), True) if pretrained else None
