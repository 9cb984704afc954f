"""Take a run to Hugging Face and back, and measure its export where dirgeo cannot be imported."""

import json
from pathlib import Path

import pytest
import torch

from megatron_ext.convert import import_model
from megatron_ext.convert.megatron.checkpoint import Checkpoint, find_iteration
from megatron_ext.convert.megatron.shard_reader import ShardReader
from megatron_ext.matching.choice import match_family
from megatron_ext.matching.differences import lost_fields
from megatron_ext.matching.saved_settings import SavedSettings
from tests.convert.conversions import TOKENS, assert_same_weights, export, logits_in_training, save_checkpoint
from tests.support.ranks import on_ranks


def losses_in_training(train, folder, *flags, **options):
    """Train into `folder/run`. Return each token's loss under the model in training, and the log."""
    result = save_checkpoint(train, folder / "run", *flags, inspect=logits_in_training, **options)
    logits, targets = torch.tensor(result.values[0])[:, :-1, :96], torch.tensor(TOKENS)[:, 1:]
    return torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none"), result.log


def there_and_back(folder):
    """Export `folder/run` and import that. The result must be the same model, with the same tensors."""
    exported = export(folder / "run", folder / "export")
    assert exported.agreement.difference < 1e-4
    imported = import_model(folder / "export", folder / "again", verify=False)
    (model, tensors), (again, its_tensors) = (as_megatron_has(folder / name) for name in ("run", "again"))
    assert_same_weights(tensors, its_tensors)
    for name in lost_fields(model, again):
        assert getattr(again, name) == pytest.approx(getattr(model, name)), name
    return exported, imported


def largest_error(forms, wanted):
    assert forms.keys() == {"whole", "cached", "padded"}
    return (torch.tensor([*forms.values()]) - wanted).abs().max().item()


def as_megatron_has(folder):
    saved = Checkpoint.read(find_iteration(folder, None))
    match = match_family(SavedSettings(saved.arguments, saved.model_config), 96)
    weights = match.family.weights(match.trained)
    reader = ShardReader(saved, match.trained, weights, skip_mtp=False)
    return match.trained, {weight: reader.read(weight) for weight in weights}


def losses_alone(folders, scratch):
    """Forked, to save the imports. `test_a_moved_model_needs_only_torch_and_transformers` starts afresh."""
    arguments = [
        str(x) for x in (Path(__file__).with_name("losses_alone.py"), json.dumps(TOKENS), scratch, *folders)
    ]

    def run():
        import runpy
        import sys

        import transformers

        # A class that dirgeo has registered would be taken in place of the folder's.
        for table in (transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
            table._extra_content.clear()
        sys.argv = arguments
        for name in [name for name in sys.modules if name.startswith(("megatron_ext.", "megatron."))]:
            sys.modules[name] = None
        return runpy.run_path(arguments[0])["LOSSES"]

    return {Path(folder): forms for folder, forms in on_ranks(run)[0].items()}
