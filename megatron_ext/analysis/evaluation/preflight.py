"""Check what lm-evaluation-harness assumes about a model and a task, before any scoring starts."""

from collections.abc import Iterator
from pathlib import Path

from lm_eval.api.instance import Instance
from lm_eval.models.utils import normalize_gen_kwargs
from transformers import PreTrainedTokenizerBase

from ...errors import DirgeoError

HARNESS_NEW_TOKENS = 256
"""How many tokens the harness generates if a task sets no number."""


def check_requests_fit(
    requests: list[Instance],
    name: str | Path,
    tokenizer: PreTrainedTokenizerBase,
    context: int,
    rows: int | None,
) -> None:
    """Refuse a request that the model cannot score, given its `context` and the `rows` of its embedding."""
    without_rows = [token for token, number in tokenizer.get_added_vocab().items() if rows and number >= rows]
    for request in requests:
        for fault in _faults(request, tokenizer, context, without_rows):
            raise DirgeoError(
                f"{name} cannot score example {request.doc_id} of {request.task_name}: {fault}. "
                "Change the task, or take it out of --tasks."
            )


def _faults(
    request: Instance, tokenizer: PreTrainedTokenizerBase, context: int, without_rows: list[str]
) -> Iterator[str]:
    for token in without_rows:
        if any(token in text for text in request.args if isinstance(text, str)):
            yield f"it has the added token {token}, for which the model's embedding has no row"
    if request.request_type == "generate_until":
        wanted = normalize_gen_kwargs(request.args[1], HARNESS_NEW_TOKENS)["max_gen_toks"]
        if wanted >= context:
            yield f"max_gen_toks asks for {wanted} new tokens, and the model's context is {context}"
    elif request.request_type == "loglikelihood":
        prompt, answer = request.args
        if prompt.isspace() and not tokenizer.encode(""):
            yield "its prompt is only white space"
        # A token has at least one byte, so few answers need to be encoded.
        if len(answer.encode()) >= context and (size := len(tokenizer.tokenize(answer))) > context:
            yield f"its answer has {size} tokens of its own, and the model's context is {context}"
