"""See what a user's own script resumes from, on Megatron 0.19 to 0.21 and in every checkpoint format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.training import checkpointing, training

from ..patching import wrap


def on_each_resume(
    before_load: Callable[[list[Any]], None], on_arguments: Callable[[object, Path | None], None]
) -> None:
    """Call `before_load` with the model's chunks, and `on_arguments` with what a resume has read.

    `on_arguments` gets the saved arguments and the iteration folder (None for a node-local checkpoint).
    A fine-tune and a release checkpoint start a new run, so they do not count as a resume.

    Upstream: Megatron has no callback for a load, and compares only a fixed list of its own arguments.
    """

    def load(original: Any, ddp_model: list[Any], *args: Any, **kwargs: Any) -> Any:
        before_load(ddp_model)
        return original(ddp_model, *args, **kwargs)

    for module in (checkpointing, training):
        wrap(module, "load_checkpoint")(load)

    @wrap(checkpointing, "_load_base_checkpoint")
    def read(original: Any, load_dir: str, args: Any, *others: Any, **options: Any) -> Any:
        state, name, is_release, kind = result = original(load_dir, args, *others, **options)
        # Before 0.21, Megatron sets the argument itself when it falls back to --pretrained-checkpoint.
        is_finetune = args.finetune if options.get("finetune") is None else options["finetune"]
        if state is not None and not (options.get("rank0") or is_release or is_finetune):
            kinds = checkpointing.CheckpointType
            folder = None if kind == kinds.LOCAL else Path(name)
            on_arguments(state.get("args"), folder.parents[1] if folder and kind == kinds.LEGACY else folder)
        return result
