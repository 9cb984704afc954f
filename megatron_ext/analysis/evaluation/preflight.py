"""Check what lm-evaluation-harness takes for granted about a model and a task, before any scoring starts."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerBase

from ...errors import DirgeoError, summarize
from ...hf import read_config
from .settings import Settings
from .suite import Suite

HARNESS_CONTEXT, HARNESS_NEW_TOKENS = 2048, 256
"""What the harness assumes where a model or a task does not say."""


def without_end_token(tokenizer: Any, name: str | Path) -> PreTrainedTokenizerBase:
    """Return a tokenizer that adds nothing after a text, and still what it added before one.

    The harness finds an answer's tokens by the length of the encoded prompt. After a prompt that ends in an
    EOS, it would miss the answer's first token and score the EOS.
    """
    text, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next((i for i in range(len(whole)) if whole[i : i + len(text)] == text), 0)
    if len(whole) == start + len(text):
        return tokenizer
    if not tokenizer.is_fast:
        raise DirgeoError(
            f"The tokenizer of {name} puts an end token (EOS) after every text, which would be scored in "
            "place of the answers. Set add_eos_token to false in its tokenizer_config.json."
        )
    plain, before = copy.deepcopy(tokenizer), whole[:start]
    tokens = [{"id": "start", "ids": before, "tokens": tokenizer.convert_ids_to_tokens(before)}]
    template = "start $A" if before else "$A"
    plain.backend_tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=tokens)
    return plain


def build_requests(suite: Suite, settings: Settings) -> list[Instance]:
    """Build every prompt, as each model's scoring will."""
    for name, task in suite.tasks.items():
        if getattr(task, "MULTIMODAL", False):
            raise DirgeoError(f"{name} needs images or sound. Take it out of --tasks.")
        try:
            task.build_all_requests(limit=settings.limit)
        except Exception as error:  # a task is arbitrary code and data
            remedy = "Lower --num-fewshot" if task.config.num_fewshot else "Check its definition"
            raise DirgeoError(
                f"Cannot build the prompts of {name}: {summarize(error)}\n"
                f"{remedy}, or take it out of --tasks."
            ) from error
    return [request for task in suite.tasks.values() for request in task.instances]


def check_requests_fit(
    requests: list[Instance], name: str | Path, tokenizer: PreTrainedTokenizerBase
) -> None:
    config = read_config(name)[0]
    context, rows = (
        resolve_max_length(config, tokenizer, default=HARNESS_CONTEXT),
        config.get_text_config().vocab_size,
    )
    without_rows = [token for token, number in tokenizer.get_added_vocab().items() if number >= rows]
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
