"""Run a sweep, and save each finished point, so that an interrupted sweep can resume."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedModel
from xxhash import xxh3_128

from ...errors import DirgeoError
from ...files import staged
from ...formats import SWEEP_PROGRESS
from ...geometry.edit import Edit
from ...hf import apply_edit
from ..passes import Perplexity, TextPasses
from ..text import Text
from .grid import SWEPT_SITES

_SAMPLES_PER_TENSOR = 4096


class Journal:
    """The losses measured so far, for one model on one text. `restart` discards another sweep's losses."""

    def __init__(self, path: Path, model: PreTrainedModel, text: Text, restart: bool = False) -> None:
        self.path, self._model = path, model
        self._fingerprint = _fingerprint(model, text)
        self.losses = self._read() if path.exists() else {}
        if path.exists() and not self.losses and not restart:
            raise DirgeoError(
                f"{path} is damaged, or holds an unfinished sweep that used a different model, text, "
                "context or dtype. Repeat that sweep's command to finish it, choose another output, or "
                "pass --overwrite to start again."
            )

    def record(self, edit: Edit, loss: float | None) -> None:
        self.losses[edit] = loss
        points = [{"edit": edit.to_dict(), "loss": loss} for edit, loss in self.losses.items()]
        with staged(self.path, overwrite=True) as draft:
            made_from = {"fingerprint": self._fingerprint, "weights": self._weights}
            draft.write_text(json.dumps(SWEEP_PROGRESS.stamp({**made_from, "points": points})))

    @cached_property
    def _weights(self) -> str:
        """Digest every weight and buffer. The fingerprint has only samples, which a small change can miss."""
        digest = xxh3_128()
        for tensor in self._model.state_dict().values():
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    def _read(self) -> dict[Edit, float | None]:
        try:
            stored = SWEEP_PROGRESS.upgrade(json.loads(self.path.read_bytes()), self.path)
            has_same_weights = "weights" not in stored or stored["weights"] == self._weights  # since 0.3
            if stored["fingerprint"] == self._fingerprint and has_same_weights:
                return {Edit.from_dict(point["edit"]): point["loss"] for point in stored["points"]}
        except (ValueError, LookupError, TypeError, DirgeoError):
            pass
        return {}


def measure_sweep(
    model: PreTrainedModel, passes: TextPasses, edits: Sequence[Edit], journal: Journal
) -> dict[Edit, Perplexity]:
    for position, edit in enumerate(edits, 1):
        if edit in journal.losses:
            continue
        with apply_edit(model, edit):
            loss = passes.perplexity(model, f"{position}/{len(edits)} {_short_name(edit)}").loss
        if loss is None and edit.is_none:
            raise DirgeoError("The unedited model's loss is not finite. Try --dtype bfloat16 or float32.")
        journal.record(edit, loss)
    return {edit: Perplexity.of(journal.losses[edit], passes.text) for edit in edits}


def _short_name(edit: Edit) -> str:
    (site,) = edit.sites
    return f"{site} s∥={edit.parallel_scale:g} s⊥={edit.perp_scale:g}" if site in SWEPT_SITES else site


def _fingerprint(model: PreTrainedModel, text: Text) -> str:
    """Digest the model and the text by their content, and not by their names.

    The model's folder may hold a later checkpoint when the sweep resumes.
    """
    config = model.config.to_dict()
    settings = {key: config[key] for key in config.keys() - {"_name_or_path", "transformers_version"}}
    digest = hashlib.sha256(json.dumps([settings, str(model.dtype)], sort_keys=True, default=str).encode())
    for parameter in model.parameters():
        sample = parameter.detach().flatten()[:: parameter.numel() // _SAMPLES_PER_TENSOR + 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    for window in text.windows:
        digest.update(torch.cat(window).numpy().tobytes())
    return digest.hexdigest()
