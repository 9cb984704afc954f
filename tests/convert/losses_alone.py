"""Compute an export's losses where dirgeo cannot be imported: `losses_alone.py TOKENS SCRATCH FOLDER...`."""

import json
import sys

tokens, scratch, *folders = sys.argv[1:]
sys.modules.update(dict.fromkeys(["megatron_ext", "megatron"]))


def main():
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache, dynamic_module_utils

    dynamic_module_utils.HF_MODULES_CACHE = f"{scratch}/modules"
    ids = torch.tensor(json.loads(tokens))

    def losses(logits):
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none").tolist()

    @torch.no_grad()
    def measure(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
        assert type(model).__module__.startswith(("transformers.", "transformers_modules."))
        cache = DynamicCache(config=model.config)
        cached = [
            model(part, past_key_values=cache, use_cache=True).logits for part in ids.split([7, 1, 7, 1], 1)
        ]
        mask = torch.nn.functional.pad(torch.ones_like(ids), (3, 2))
        positions = (mask.cumsum(1) - 1).clamp_min(0)
        padded = model(
            torch.nn.functional.pad(ids, (3, 2)), attention_mask=mask, position_ids=positions
        ).logits
        forms = {"whole": model(ids).logits, "cached": torch.cat(cached, 1), "padded": padded[:, 3:-2]}
        return {name: losses(logits) for name, logits in forms.items()}

    return {folder: measure(folder) for folder in folders}


LOSSES = main()
