"""Put each run's flags through the launch script's own checks, before any run trains.

The checks import Megatron and patch it, so they run in a process of their own.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import DirgeoError, summarize
from ..settings.setting import flag_of
from .flags import Flags

_SPLITS = ("tensor-model", "pipeline-model", "context", "expert-model")
_TOKENIZER = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file")
_NO_EXPORT = "export: NOT POSSIBLE: "


@dataclass(frozen=True)
class Rehearsal:
    """What is known of a run before it trains. A number is None if the flags do not determine it."""

    tokens: int | None = None
    """The number of tokens that it will train on."""
    flops_per_token: float | None = None
    validation_tokens: int | None = None
    """The number of tokens that its own --eval-iters would read."""
    context: int | None = None
    tokenizer: dict[str, str | None] = field(default_factory=dict)
    """The settings that select the tokenizer."""
    contents: dict[str, Any] | None = None
    """The digests of its tokenizer and its data, as a launch records them."""
    refusal: str = ""
    no_export: str = ""
    """Why its checkpoint could not be exported."""

    @classmethod
    def of_flags(cls, words: Sequence[str], first_step: int) -> "Rehearsal":
        """Read what the flags say without Megatron."""
        flags = Flags(words)
        context, batch = flags.number("--seq-length"), flags.number("--global-batch-size")
        iterations = flags.number("--eval-iters") if "--eval-iters" in flags else 100  # Megatron's default
        validation = iterations * (flags.number("--eval-global-batch-size") or batch) * context
        if "--step-batch-size-schedule" in flags:
            batch = 0
        samples = flags.number("--train-samples") or flags.number("--train-iters") * batch
        return cls(
            tokens=context * (samples - first_step * batch) or None,
            validation_tokens=None if "--full-validation" in flags else validation or None,
            context=context or None,
            tokenizer={name: flags.value(flag_of(name)) for name in _TOKENIZER},
        )


def rehearse(commands: Mapping[str, list[str]], ranks: int | None) -> dict[str, Rehearsal]:
    """Check each list of flags for a job of `ranks` ranks, or by default for the smallest job that fits."""
    with tempfile.TemporaryDirectory() as folder:
        request, answer = Path(folder, "request.json"), Path(folder, "answer.json")
        request.write_text(json.dumps([commands, ranks]))
        ended = subprocess.run(
            [sys.executable, "-m", __name__, request, answer],
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not answer.exists():
            cause = (ended.stderr.strip().splitlines() or [f"status {ended.returncode}"])[-1]
            return dict.fromkeys(
                commands, Rehearsal(refusal=f"Megatron did not start on this machine: {cause}")
            )
        return {name: Rehearsal(**found) for name, found in json.loads(answer.read_bytes()).items()}


def rehearse_here(commands: Mapping[str, list[str]], ranks: int | None) -> dict[str, Rehearsal]:
    """Like `rehearse`, but in this process. The process cannot be used for anything else afterwards."""
    from ..training.cluster.cuda_connections import limit_connections

    for words in commands.values():
        limit_connections(words)  # before any import can start CUDA
    from ..compat import prepare_megatron, require_pinned_megatron

    require_pinned_megatron()
    prepare_megatron()
    return {name: _rehearse_one(words, ranks) for name, words in commands.items()}


def _checked_run() -> tuple[Any, dict[str, Any]]:
    """Do all that a launch does before its ranks connect, and read its tokenizer and its shards."""
    from megatron.training.argument_utils import resolve_tokenizer_vocab_size
    from megatron.training.global_vars import rebuild_tokenizer, set_run_config, unset_global_variables

    from ..training.checks.contents import examine_contents
    from ..training.configure import configure
    from ..training.rules.declarations import refuse_undeclared

    unset_global_variables()
    run = configure()
    set_run_config(run.config)
    run.config.finalize()
    rebuild_tokenizer(run.config, run.args)
    resolve_tokenizer_vocab_size(run.config)
    contents = examine_contents(run.start, run.changes, alone=True)
    refuse_undeclared(contents.undeclared, run.changes.flags, run.args, run.start)
    return run, contents.definition.contents()


def _rehearse_one(words: list[str], ranks: int | None) -> Rehearsal:
    from megatron.training.training import num_floating_point_operations

    job = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks or _fewest_ranks(Flags(words)))}
    sys.argv[1:] = words
    environment = dict(os.environ)
    os.environ.update(job)
    try:
        run, contents = _checked_run()
    except (Exception, SystemExit) as error:  # the launch would end on it too
        return Rehearsal(refusal=str(error) if isinstance(error, DirgeoError) else summarize(error))
    finally:  # one run's flags may set variables that another's checks read
        os.environ.clear()
        os.environ.update(environment)
    args = run.args
    context = args.seq_length
    validation = 0 if args.full_validation else args.eval_iters * args.eval_global_batch_size * context
    no_export = (note.removeprefix(_NO_EXPORT) for note in run.notes if note.startswith(_NO_EXPORT))
    return Rehearsal(
        tokens=_tokens(run, is_batch_known=bool(ranks) or "--global-batch-size" in Flags(words)),
        flops_per_token=num_floating_point_operations(run.config.model, 1, sequence_length=context) / context,
        validation_tokens=validation or None,
        context=context,
        tokenizer={name: getattr(args, name) for name in _TOKENIZER},
        contents=contents,
        no_export=next(no_export, ""),
    )


def _fewest_ranks(flags: Flags) -> int:
    tensor, pipeline, context, experts = (flags.number(f"--{x}-parallel-size") or 1 for x in _SPLITS)
    of_experts = experts * (flags.number("--expert-tensor-parallel-size") or tensor)
    return pipeline * math.lcm(tensor * context, of_experts)


def _tokens(run: Any, is_batch_known: bool) -> int | None:
    args, start = run.args, run.start
    done = start.samples if start and start.resumes_after else 0
    if args.train_samples:
        return int((args.train_samples - done) * args.seq_length)
    if not (is_batch_known and args.train_iters):
        return None
    steps = args.train_iters - (start.resumes_after if start else 0)
    return int(steps * args.global_batch_size * args.seq_length)


if __name__ == "__main__":
    request, answer = map(Path, sys.argv[1:])
    found = rehearse_here(*json.loads(request.read_bytes()))
    answer.write_text(json.dumps({name: asdict(each) for name, each in found.items()}))
