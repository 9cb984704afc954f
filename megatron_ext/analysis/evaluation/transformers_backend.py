"""Score through lm-evaluation-harness's transformers backend."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from inspect import signature
from itertools import batched
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel

from ...hf.as_trained import TextEncoder
from .backend import AsTrained, Likelihood, TokenRequest


class TransformersBackend(AsTrained, HFLM):
    def __init__(self, model: PreTrainedModel, encoder: TextEncoder, context: int, batch_size: int) -> None:
        self.shown_as, self.encoder, self.context = model.name_or_path, encoder, context
        # The tokenizer's own padding token may have no row in the embedding.
        encoder.tokenizer.pad_token_id = encoder.end
        # Only the task decides how to decode, so drop the folder's penalties, beams and temperature.
        stated = model.generation_config.eos_token_id
        ends = {encoder.end, *(stated if isinstance(stated, list) else [stated])} - {None}
        model.generation_config = GenerationConfig(eos_token_id=list(ends))
        # The harness warns twice that it was handed a loaded model.
        log = logging.getLogger(HFLM.__module__)
        level = log.level
        log.setLevel(logging.ERROR)
        try:
            super().__init__(model, "causal", tokenizer=encoder.tokenizer, batch_size=batch_size)
        finally:
            log.setLevel(level)

    @torch.no_grad()
    def likelihoods(self, requests: Sequence[TokenRequest], share: float) -> list[Likelihood]:
        """Compute logits only where there is an answer. The harness computes them for the prompts too."""
        answers: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(dict)
        for number, (_, prompt, answer) in enumerate(requests):  # choices of one token share their input
            answers[tuple((prompt + answer)[-self.max_length - 1 : -1])][number] = answer
        scores: dict[int, Likelihood] = {}
        # The longest first: similar lengths need little padding, and a lack of memory shows at once.
        for inputs in batched(sorted(answers, key=len, reverse=True), self.batch_size):
            first = min(len(ids) - len(answer) for ids in inputs for answer in answers[ids].values())
            for ids, logits in zip(inputs, self._logits_from(first, inputs), strict=True):
                for number, answer in answers[ids].items():
                    scores[number] = _likelihood(logits[: len(ids) - first][-len(answer) :], answer)
                self.advance(share * len(answers[ids]))
        return [scores[number] for number in range(len(requests))]

    def _logits_from(self, position: int, inputs: Sequence[tuple[int, ...]]) -> Tensor:
        """Return the logits from `position` on. A causal model needs no mask for padding on the right."""
        ids = pad_sequence(list(map(torch.tensor, inputs)), batch_first=True).to(self.device)
        kept = ids.size(1) - position
        options = (
            {"logits_to_keep": kept} if "logits_to_keep" in signature(self.model.forward).parameters else {}
        )
        return self.model(ids, use_cache=False, **options).logits[:, -kept:]

    def tok_batch_encode(
        self, strings: Sequence[str], left_truncate_len: int, **unused: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the prompts of a batch to generate from, padded on the left, and their mask."""
        whole = self.encoder.prompts(strings)
        if max(map(len, whole)) > left_truncate_len:
            self.note_cut_prompts()
        prompts = [torch.tensor(ids[-left_truncate_len:]) for ids in whole]
        return (
            pad_sequence(prompts, True, self.tokenizer.pad_token_id, "left"),
            pad_sequence(list(map(torch.ones_like, prompts)), True, 0, "left"),
        )

    def _model_generate(self, context: Tensor, max_length: int, **options: Any) -> Tensor:
        generated = super()._model_generate(context, min(max_length, self.max_length), **options)
        self.advance(len(context))
        return generated


def _likelihood(logits: Tensor, answer: list[int]) -> Likelihood:
    tokens = torch.tensor(answer, device=logits.device)
    total = logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None]).sum()
    return float(total), torch.equal(logits.argmax(-1), tokens)
