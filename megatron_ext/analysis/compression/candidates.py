"""Check the compressed models that the user passes, and make new ones from the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.quantizers import AutoHfQuantizer

from ...errors import DirgeoError, explaining
from ...files import staged
from ...hf import load_model, read_config
from ...hf.model_files import weight_files
from ..passes import TextPasses
from .awq import check_awq, group_size, quantize
from .methods import AWQ, WANDA_BLOCKS
from .wanda import input_widths, prune

_SHAPE = ("model_type", "num_hidden_layers", "hidden_size", "vocab_size")


@dataclass(frozen=True)
class Calibration:
    text: str
    windows: Tensor


def check_candidates(baseline: str, checkpoints: Sequence[str], methods: Sequence[str]) -> None:
    """Refuse models that would fail later or are not comparable. Only their configs are loaded."""
    config, edit = read_config(baseline)
    if methods and getattr(config, "quantization_config", None):
        raise DirgeoError(f"{baseline} is already quantized. Use the unquantized model as the baseline.")
    _check_format(baseline, config)
    if AWQ in methods:
        check_awq(config)
    for checkpoint in checkpoints:
        their_config, their_edit = read_config(checkpoint)
        if their_edit != edit:
            raise DirgeoError(
                f"{checkpoint} has the edit {their_edit}, and {baseline} has {edit}. The measured error "
                "would then include the edit's effect. Compare models that have the same edit. `dirgeo "
                "edit` adds an edit to a model."
            )
        _check_shape(checkpoint, their_config.get_text_config(), config.get_text_config())
        _check_format(checkpoint, their_config)
        weight_files(checkpoint)


def load_like(baseline: PreTrainedModel, name: str) -> PreTrainedModel:
    return load_model(name, baseline.dtype, baseline.device)


@dataclass(frozen=True)
class Maker:
    """Compresses fresh copies of the baseline."""

    name: str
    baseline: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    passes: TextPasses

    def describe(self, method: str) -> str:
        """Describe what `make` would do. Refuse a model that the method does not support."""
        if method == AWQ:
            return f"AWQ, 4 bits with a zero point, in groups of {group_size(self.baseline)}"
        block = WANDA_BLOCKS[method]
        widths = input_widths(self.baseline)
        if block and any(width % block for width in widths):
            raise DirgeoError(
                f"{method} needs matrices whose input widths are multiples of {block}, and this model has "
                f"{sorted(widths)}. Remove {method} from --make."
            )
        return f"Wanda, 50%, {f'{block // 2}:{block}' if block else 'unstructured'}"

    def make(self, method: str, calibration: Tensor) -> PreTrainedModel:
        model = load_like(self.baseline, self.name)
        size, progress = self.passes.batch_size, self.passes.progress
        if method == AWQ:
            quantize(model, *read_config(self.name), self.tokenizer, calibration, size)
        else:
            prune(model, calibration, WANDA_BLOCKS[method], size, partial(progress, f"{method}: pruning"))
        return model

    def save(self, model: PreTrainedModel, folder: Path, overwrite: bool) -> None:
        with staged(folder, overwrite) as draft:
            model.save_pretrained(draft)
            self.tokenizer.save_pretrained(draft)


def _check_shape(name: str, theirs: PreTrainedConfig, baseline: PreTrainedConfig) -> None:
    for key in _SHAPE:
        if getattr(theirs, key) != getattr(baseline, key):
            raise DirgeoError(
                f"{name} has {key} {getattr(theirs, key)}, and the baseline has {getattr(baseline, key)}. "
                "Layers are compared one to one, so pass a compressed copy of the baseline."
            )


def _check_format(name: str, config: PreTrainedConfig) -> None:
    """Refuse a quantized format that cannot be read here.

    transformers would load an unknown format as if it were not quantized.
    """
    if not (settings := getattr(config, "quantization_config", None)):
        return
    with explaining(f"Cannot read the quantized format of {name} here"):
        AutoHfQuantizer.from_config(settings, pre_quantized=True).validate_environment(device_map=None)
