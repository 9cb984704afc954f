"""Have the model read the token ids that were stored."""

from typing import Any

from megatron.core.datasets import megatron_dataset
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer

from ..patching import wrap

NO_TOKEN = -1


def keep_stored_pad_tokens() -> None:
    """Treat the tokenizer's pad token as any other token, when it occurs in the data.

    It is left out of the loss only on request, by --allow-ambiguous-pad-tokens or --null-tokenizer-pad-id.

    Upstream: the dataset pads a short sample with that token, and then replaces it by id 0 everywhere. But
    many tokenizers pad with the token that separates texts, and corpora spell it out.
    """

    @wrap(megatron_dataset.MegatronDataset, "__init__")
    def build(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if isinstance(self, GPTDataset):
            is_null = isinstance(getattr(self.config.tokenizer, "_tokenizer", None), NullTokenizer)
            is_asked = (is_null or self.config.allow_ambiguous_pad_tokens) and self._pad_token_id != NO_TOKEN
            self.id_without_loss, self._pad_token_id = self._pad_token_id if is_asked else None, NO_TOKEN

    @wrap(GPTDataset, "__getitem__")
    def sample(original: Any, self: Any, index: int | None) -> dict[str, Any]:
        result = original(self, index)
        if self.id_without_loss is not None:
            result["loss_mask"][result["labels"] == self.id_without_loss] = 0
        return result


PATCHES = [keep_stored_pad_tokens]
