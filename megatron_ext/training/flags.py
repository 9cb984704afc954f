"""Add dirgeo's flags to Megatron's parser."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError

from ..edit_flags import add_edit_flags
from ..geometry.edit import TRAINING_SITES
from ..mcore.qkv.paths import AUTO, PATHS
from .zero.flags import add_zero_flags

PREFIX = "dirgeo-"


def add_flags(parser: ArgumentParser) -> ArgumentParser:
    add_edit_flags(parser, TRAINING_SITES, PREFIX)
    add = parser.add_argument_group("dirgeo launch").add_argument
    about = (
        "YAML files whose keys are flags. A later file overrides an earlier one, and a typed flag overrides "
        "all files"
    )
    add("--config", nargs="+", metavar="FILE", default=SUPPRESS, help=about)
    add(
        "--dirgeo-log-interval", type=_interval, default=0, help="steps between measurements (default 0, off)"
    )
    about = (
        "in latent attention without --q-lora-rank, leave the query out of --qk-layernorm, as DeepSeek does"
    )
    add("--dirgeo-no-query-norm", action="store_true", help=about)
    about = "initialize attention's output projection with zeros, as a control for the edit in an A/B"
    add("--dirgeo-zero-attention-output", action="store_true", help=about)
    about = (
        "how q, k and v are split and rotated on Transformer Engine. fused uses dirgeo's kernels, "
        "megatron-fused uses Megatron's fused_single_qkv_rope, and plain is Megatron's default. The "
        "default, auto, is fused where possible"
    )
    add("--dirgeo-qkv-path", choices=(AUTO, *PATHS), default=AUTO, help=about)
    about = (
        "allow these settings to differ from the checkpoint's, such as: seq-length data-path. If you list a "
        "setting here and do not pass its flag, it gets Megatron's default"
    )
    add("--dirgeo-change", nargs="+", action="extend", default=[], metavar="NAME", help=about)
    about = "start a branch from --load with a new edit. It keeps the optimizer, schedule and data position"
    add("--dirgeo-change-edit", action="store_true", help=about)
    about = "steps over which the scales move from the checkpoint's edit to the new one (default 0, at once)"
    add("--dirgeo-ramp-steps", type=_interval, default=0, help=about)
    about = (
        "remove the edit linearly. Step START has the full edit, and from step END on the model is a stock "
        "one. Give each as a step, or as a share of --train-iters such as 80%%"
    )
    add("--dirgeo-ramp-out", type=_step_or_share, nargs=2, metavar=("START", "END"), help=about)
    about = (
        "validate on this many tokens, the same ones every time (default: as many as in --eval-iters "
        "batches). With 0, each validation reads new samples, as in stock Megatron"
    )
    add("--dirgeo-validation-tokens", type=_interval, metavar="N", help=about)
    about = "let stock Megatron load the checkpoints. It would run them without their edit"
    add("--dirgeo-allow-stock-load", action="store_true", help=about)
    about = "load a checkpoint that holds Python objects or refers to modules. Loading it can run any code"
    add("--dirgeo-trust-checkpoint", action="store_true", help=about)
    about = "where to keep the run's record (default: dirgeo-record in --tensorboard-dir, or else in --save)"
    add("--dirgeo-record", metavar="DIR", help=about)
    add("--local_rank", type=int, default=SUPPRESS, help="the deepspeed launcher's spelling of --local-rank")
    add_zero_flags(parser)
    # Megatron's usage runs to hundreds of lines, which would bury the message about a mistyped flag.
    parser.usage = "%(prog)s <Megatron flags> --dirgeo-site SITE [SITE ...]  (--help lists every flag)"
    return parser


def _interval(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a whole number, or 0 for off, not {text!r}")
    return int(text)


def _step_or_share(text: str) -> int | str:
    if not re.fullmatch(r"\d+|\d+(\.\d+)?%", text):
        raise ArgumentTypeError(f"expected a step, or a share of the run such as 80%, not {text!r}")
    return int(text) if text.isdecimal() else text
