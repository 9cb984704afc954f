"""Use a saved model where dirgeo, Megatron and Triton cannot be imported: `load_alone.py MODEL SCRATCH`."""

import os
import sys

folder, scratch = sys.argv[1:]
sys.modules.update(dict.fromkeys(["megatron_ext", "megatron", "triton"]))
os.environ.update(HF_MODULES_CACHE=f"{scratch}/modules", HF_HUB_OFFLINE="1")


def main():
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def close(got, wanted):
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)

    expected = load_file(f"{scratch}/expected.safetensors")
    ids = expected["ids"]
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert AutoTokenizer.from_pretrained(folder, trust_remote_code=True).eos_token == "<end>"
    close(model(ids).logits, expected["logits"])

    steps = model.generate(ids, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    close(torch.stack(steps.logits, 1), model(steps.sequences).logits[:, -5:-1])

    before = model.train()(ids, labels=ids).loss
    before.backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert model(ids, labels=ids).loss < before
    model.eval().save_pretrained(f"{scratch}/tuned")
    tuned = AutoModelForCausalLM.from_pretrained(f"{scratch}/tuned", trust_remote_code=True)
    close(tuned(ids).logits, model(ids).logits)


main()
