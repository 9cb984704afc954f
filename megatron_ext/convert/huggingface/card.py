"""Write the model card, the README.md of an exported model."""

from textwrap import indent

from ... import __version__
from ...geometry.edit import Edit
from ..verify.comparison import Agreement


def model_card(
    family: str,
    parameters: int,
    iteration: int | None,
    edit: Edit,
    agreement: Agreement | None,
    notes: list[str],
) -> str:
    """It names no path of the machine that trained the model, since cards get published."""
    trained = f" at iteration {iteration:,}" if iteration else ""
    checked = (
        "Its logits were not compared with Megatron's."
        if agreement is None
        else f"In float32 its logits are within {agreement.difference:.1e} of Megatron's on random tokens."
    )
    if edit.is_none:
        about, option = "It has no edit, and loads as the stock class.", ""
    else:
        about = (
            f"It carries the edit `{edit}`, which the code in this folder applies; that needs only torch and "
            "transformers. `vllm serve path/to/this/folder --trust-remote-code` runs it too.\n\n"
            "A runtime that does not run this code cannot compute the model. In particular, a conversion to "
            "GGUF, for llama.cpp or Ollama, would drop the edit and give another model."
        )
        option = ", trust_remote_code=True"
    # Indented as code, because a note can quote a name from the checkpoint.
    remarks = "\n## Notes from the export\n\n" + indent("\n".join(notes), "    ") + "\n" if notes else ""
    return f"""\
---
library_name: transformers
pipeline_tag: text-generation
tags: [dirgeo, megatron]
---

# {family} model with {parameters:,} parameters

Exported from a Megatron-Core checkpoint{trained} by dirgeo {__version__}. {checked}

{about}

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("path/to/this/folder"{option})
```
{remarks}"""
