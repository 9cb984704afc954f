"""Turn the harness's requests into tokens as the model saw them in training, for every backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ... import log
from ...errors import DirgeoError
from ...hf.as_trained import TextEncoder

type TokenRequest = tuple[tuple[str, str] | None, list[int], list[int]]
"""The prompt and the answer as text, if there is any, and then as tokens."""
type Likelihood = tuple[float, bool]
"""An answer's log-likelihood, and whether greedy decoding gives that answer."""


class AsTrained:
    """A mixin that makes a harness backend feed text to the model in the same form as in training.

    Without it, the harness adds a second BOS, and uses positions that the model was not trained on.
    """

    shown_as: str
    encoder: TextEncoder
    context: int
    advance: Callable[[float], None] = staticmethod(lambda requests: None)
    """Called with the number of harness requests that have finished since the last call."""

    @property
    def max_length(self) -> int:
        return self.context

    @property
    def longest_answer(self) -> int:
        return self.max_length

    @property
    def prefix_token_id(self) -> int:
        return self.encoder.start[0]

    @property
    def eot_token_id(self) -> int | None:
        return self.encoder.end

    def likelihoods(self, requests: Sequence[TokenRequest], share: float) -> list[Likelihood]:
        """Run the model. For progress, each of `requests` counts as `share` of one harness request."""
        raise NotImplementedError

    def tok_encode(self, text: Any, add_special_tokens: bool | None = None) -> Any:
        encode = self.encoder.bare if add_special_tokens is False else self.encoder.prompts
        return encode([text])[0] if isinstance(text, str) else encode(text)

    def loglikelihood(self, requests: list[Instance]) -> list[Likelihood]:
        # The harness would encode one text at a time, and each prompt again for each of its choices.
        pairs = [request.args for request in requests]
        texts = list({text for prompt, answer in pairs for text in (prompt.rstrip(), prompt + answer)})
        self._encoded = dict(zip(texts, self.encoder.prompts(texts), strict=True))
        try:
            return super().loglikelihood(requests)  # type: ignore[misc]
        finally:
            del self._encoded

    def _encode_pair(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """Encode a prompt and its answer. As in the harness, the prompt's last spaces go to the answer."""
        question = prompt.rstrip()
        answer = prompt[len(question) :] + answer
        first, whole = self._encoded[question], self._encoded[question + answer]
        if not question:
            return first, self.encoder.bare([answer])[0]
        if whole[: len(first)] == first:
            return first, whole[len(first) :]
        # One token spans the end of the prompt and the start of the answer, which the harness would skip.
        # Some tokenizers add a space at the start of a text. Encoding after a line break avoids that space.
        anchor, anchored, alone = self.encoder.bare(["\n", "\n" + answer, answer])
        return first, anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False) -> list[Likelihood]:
        for (_, text), _, answer in requests:
            if not 0 < len(answer) <= self.longest_answer:
                raise DirgeoError(
                    f"The answer {text[:40]!r} has {len(answer)} tokens, not counting the prompt, but "
                    f"{self.shown_as} can only score answers of 1 to {self.longest_answer} tokens. Change "
                    "or drop that example."
                )
        # For an empty prompt the harness has one token, and a tokenizer may begin a text with several.
        requests = [(texts, prompt if texts[0] else self.encoder.start, x) for texts, prompt, x in requests]
        if any(len(prompt) + len(answer) - 1 > self.longest_answer for _, prompt, answer in requests):
            self.note_cut_prompts()
        return self._checked_likelihoods(requests, 1)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Score each token of each document once, in the harness's windows. Start tokens are not scored."""
        start = self.encoder.start
        documents = []
        for ids in self.encoder.bare([request.args[0] for request in requests]):
            tokens = start[1:] + (ids[len(start) :] if ids[: len(start)] == start else ids)
            rolling = get_rolling_token_windows(tokens, start[0], self.longest_answer, context_len=1)
            windows = [(None, context, scored) for context, scored in map(make_disjoint_window, rolling)]
            if windows:
                windows[0] = (None, start, windows[0][2][len(start) - 1 :])
            documents.append([window for window in windows if window[2]])
        flat = [window for windows in documents for window in windows]
        scores = iter(self._checked_likelihoods(flat, len(requests) / max(len(flat), 1)))
        return [math.fsum(score for score, _ in islice(scores, len(windows))) for windows in documents]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return super().generate_until(list(map(_with_stated_decoding, requests)))  # type: ignore[misc]

    def note_cut_prompts(self) -> None:
        log.warn(
            f"Some prompts do not fit the model's {self.max_length:,} positions. Their start is cut off."
        )

    def _checked_likelihoods(self, requests: Sequence[TokenRequest], share: float) -> list[Likelihood]:
        scores = self.likelihoods(requests, share)
        # The harness would pick the first choice, and report what looks like chance.
        if any(math.isnan(score) for score, _ in scores):
            raise DirgeoError(f"{self.shown_as} gives NaN. Try --dtype float32, then check its weights.")
        return scores


def _with_stated_decoding(request: Instance) -> Instance:
    """State the temperature and the top-k, for which transformers and vLLM have different defaults.

    Under vLLM, a task that sets neither a temperature nor `do_sample` would be sampled.
    """
    prompt, given = request.args
    if normalize_gen_kwargs(given)["do_sample"]:
        decoding = {"temperature": 1.0, "top_k": 0, **given, "do_sample": True}
    else:
        decoding = {**given, "temperature": 0.0, "do_sample": False}
    return replace(request, arguments=(prompt, decoding))
