"""Record which weights llmcompressor's Wanda prunes. It dropped that method in 0.15, so install 0.14 first.

python -m tests.analysis.record_wanda
"""

import tempfile
from pathlib import Path

from safetensors.torch import save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from tests.support.hf_models import byte_tokenizer, tiny_model, tokens

MASKS = Path(__file__).with_name("wanda_masks.safetensors")
CALIBRATION = tokens(length=16, batch=5)
STRUCTURES = {None: "0:0", 8: "4:8", 4: "2:4"}


def pruned_weights(model, structure):
    return {f"{structure} {name}": x == 0 for name, x in model.state_dict().items() if "proj.weight" in name}


if __name__ == "__main__":
    from llmcompressor import oneshot
    from llmcompressor.modifiers.pruning.wanda import WandaPruningModifier

    masks, data = {}, DataLoader([{"input_ids": ids} for ids in CALIBRATION])
    with tempfile.TemporaryDirectory() as folder:
        tiny_model("llama").save_pretrained(folder)
        for structure in STRUCTURES.values():
            model = AutoModelForCausalLM.from_pretrained(folder)
            options = {"mask_structure": structure, "targets": ["Linear"], "ignore": ["re:.*lm_head"]}
            recipe = WandaPruningModifier(sparsity=0.5, **options)
            oneshot(model=model, processor=byte_tokenizer(), recipe=recipe, dataset=data)
            masks |= pruned_weights(model, structure)
    save_file(masks, MASKS)
