"""Make Megatron's classic tokenizers use --vocab-file and --merge-file.

Megatron passes the two files to `AutoTokenizer` beside the name of a model on the Hub. transformers 5 prefers
that model's tokenizer.json, so the run would take GPT-2's or BERT's vocabulary without a word.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from megatron.core.tokenizers.text.libraries import huggingface_tokenizer, megatron_hf_tokenizer

from ...errors import explaining
from ..patching import wrap


def install() -> None:
    @wrap(megatron_hf_tokenizer.MegatronHFTokenizer, "__init__")
    def build(original: Any, self: Any, tokenizer_path: str, **options: Any) -> None:
        vocabulary, merges = options.get("vocab_file"), options.get("merges_file")
        if not vocabulary:
            return original(self, tokenizer_path, **options)
        from transformers import BertTokenizer, GPT2Tokenizer

        is_bpe = "GPT2" in tokenizer_path
        files = {"vocab.json": vocabulary, "merges.txt": merges} if is_bpe else {"vocab.txt": vocabulary}
        with tempfile.TemporaryDirectory() as folder:
            with explaining("Cannot make a tokenizer of --vocab-file and --merge-file"):
                for name, source in files.items():
                    shutil.copyfile(source, Path(folder, name))
                if is_bpe:
                    GPT2Tokenizer.from_pretrained(folder).save_pretrained(folder)
                else:
                    lowers = "Lower" in tokenizer_path
                    BertTokenizer.from_pretrained(folder, do_lower_case=lowers).save_pretrained(folder)
            huggingface_tokenizer.HuggingFaceTokenizer.__init__(self, folder, **options)
        return None
