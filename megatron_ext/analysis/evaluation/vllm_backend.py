"""Score through lm-evaluation-harness's own vLLM backend. Importing this imports vLLM."""

import gc
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lm_eval.models.vllm_causallms import VLLM

from ...errors import DirgeoError, explaining
from ...geometry.edit import Edit
from ...hf import read_config
from ...hf.as_trained import TextEncoder
from ...hf.folder import link_with_own_code
from ...hf.runtimes import missed_by_own_code
from ...redaction import redacted
from .backend import AsTrained, Likelihood, TokenRequest
from .settings import Settings


class VllmBackend(AsTrained, VLLM):
    def __init__(self, folder: str, encoder: TextEncoder, context: int, **options: Any) -> None:
        self.encoder = encoder
        super().__init__(folder, trust_remote_code=True, **options)
        self.context = min(context, self.model.llm_engine.model_config.max_model_len)

    @property
    def longest_answer(self) -> int:
        return self.max_length - 2  # vLLM needs room for one token before it and one after

    def likelihoods(self, requests: Sequence[TokenRequest], share: float) -> list[Likelihood]:
        scores = VLLM._loglikelihood_tokens(self, list(requests), disable_tqdm=True)
        self.advance(share * len(requests))
        return scores

    @property
    def dtype_name(self) -> str:
        return str(self.model.llm_engine.model_config.dtype).removeprefix("torch.")


@contextmanager
def served(
    name: str | Path, edit: Edit, encoder: TextEncoder, context: int, settings: Settings
) -> Iterator[VllmBackend]:
    """Start an engine for a model under `edit`. It runs the installed code, never the code in the folder."""
    with tempfile.TemporaryDirectory() as folder:
        link_with_own_code(name, Path(folder), edit)
        options = {"dtype": settings.dtype or "auto", **_implementation(name), **(settings.vllm_args or {})}
        with (
            _without_secrets(options),
            explaining(
                f"vLLM could not start {name}", "Its log above has the cause. See docs/how-to/serving.md."
            ),
            _output_to_stderr(),
        ):
            backend = VllmBackend(folder, encoder, context, **options)
        backend.shown_as = str(name)
        try:
            yield backend
        finally:  # the next engine needs the GPU's memory
            backend.model.llm_engine.engine_core.shutdown()
            del backend.model
            gc.collect()


def _implementation(name: str | Path) -> dict[str, str]:
    """Select the transformers implementation if vLLM's own code would compute a different model."""
    return {"model_impl": "transformers"} if missed_by_own_code(read_config(name)[0]) else {}


@contextmanager
def _without_secrets(options: dict[str, Any]) -> Iterator[None]:
    """Hide the secrets among the engine's arguments, which vLLM logs, and may quote in an error."""

    def hide(record: logging.LogRecord) -> bool:
        record.msg, record.args = redacted(record.getMessage(), options), None
        return True

    with ExitStack() as undo:
        for handler in logging.getLogger("vllm").handlers:
            handler.addFilter(hide)
            undo.callback(handler.removeFilter, hide)
        try:
            yield
        except DirgeoError as error:
            raise DirgeoError(redacted(str(error), options)) from None


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep the logs of the processes that vLLM starts out of the result, which may be JSON."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)
