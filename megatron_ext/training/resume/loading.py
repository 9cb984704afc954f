"""Put dirgeo's safeguards around Megatron's reading of a checkpoint."""

from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from megatron.training import training
from megatron.training.checkpointing import load_args_from_checkpoint

from ...compat.patching import wrap
from ...errors import DirgeoError
from .optimizer_settings import settings_reconciled
from .start import Start
from .untrusted import data_only


def take_checkpoint_arguments(args: Namespace, start: Start | None) -> None:
    """Carry out --use-checkpoint-args."""
    if args.load is None and args.pretrained_checkpoint is None:
        raise DirgeoError("--use-checkpoint-args needs --load or --pretrained-checkpoint.")
    with _reading(args, start):
        load_args_from_checkpoint(args, load_arg="pretrained_checkpoint")
        load_args_from_checkpoint(args)


def safeguard_loading(args: Namespace, start: Start | None) -> None:
    @wrap(training, "load_checkpoint")
    def load_checkpoint(
        load: Any, model: Any, optimizer: Any, opt_param_scheduler: Any, **options: Any
    ) -> Any:
        # The schedule of a fine-tune starts anew, and Megatron sets it.
        resumed = optimizer if start and not start.finetune else None
        with _reading(args, start), settings_reconciled(resumed, opt_param_scheduler):
            return load(model, optimizer, opt_param_scheduler, **options)


def _reading(args: Namespace, start: Start | None) -> AbstractContextManager[None]:
    # A node-local checkpoint is itself a pickled object.
    is_trusted = args.dirgeo_trust_checkpoint or args.non_persistent_ckpt_type == "local"
    return nullcontext() if is_trusted or start is None else data_only(start.folder)
