"""Explain what was compared and what each column means, for a reader who did not run the A/B."""

import shlex
from collections.abc import Iterator, Sequence

from ...analysis.evaluation.results import CONFIDENCE
from ...analysis.report.page import Block, Table
from ...geometry.edit import NONE, RESIDUAL_ATTN, RESIDUAL_MLP, VALUE_EXCLUDE_SELF, VALUE_FULL
from ...redaction import redacted
from ..comparison.study import ArmResult
from ..runs import Run
from .numbers import counted
from .tables import filled_table

_THE_EDIT = (
    "Part of a layer's update is parallel to what a token already holds, and only rescales it. An edit "
    "scales that part. An arm is one way to train. Each arm is compared with its baseline seed by seed, "
    "which cancels most of the noise."
)
_SITES = {
    NONE: "No edit",
    VALUE_FULL: "Edits attention's output along the token's own value",
    VALUE_EXCLUDE_SELF: "Edits what attention gathers from other tokens, along the token's own value",
    RESIDUAL_ATTN: "Edits attention's update along the residual stream",
    RESIDUAL_MLP: "Edits the MLP's update along the residual stream",
}
_COLUMNS = {
    "seeds": "The runs that are compared. A seed determines the initial weights and the order of the data.",
    "loss": "The mean over seeds, in nats per token. Lower is better.",
    "baseline's loss": "The baseline's mean loss over the same seeds.",
    "loss change": (
        "The arm's loss minus the baseline's loss, after the same number of tokens. Below zero is better."
    ),
    "at equal cost": (
        "The difference in loss after the same training time. In that time, the slower arm sees fewer tokens."
    ),
    "tokens to match": (
        "How many tokens the arm needs to reach the baseline's final loss, as a share of the baseline's "
        "tokens."
    ),
    "step time": "How much longer the arm takes than the baseline for the same tokens.",
    "zero-shot": (
        "The mean score on the tasks, which the model was not trained for. Higher is better for an accuracy."
    ),
    "score change": (
        "The arm's score minus the baseline's. We compute two confidence intervals, one over seeds and one "
        "over examples. ± shows the wider one."
    ),
    "±": f"Half of the {CONFIDENCE:.0%} confidence interval. A change smaller than this may be luck.",
}


def glossary(columns: Sequence[str]) -> Table:
    shown = ["loss" if name in ("validation loss", "training loss") else name for name in (*columns, "±")]
    rows = [(name, text) for name, text in _COLUMNS.items() if name in shown]
    return Table(["column", "meaning"], rows, "What the columns mean", folded=True)


def what_was_compared(results: Sequence[ArmResult], families: Sequence[Sequence[ArmResult]]) -> list[Block]:
    blocks: list[Block] = [_THE_EDIT, filled_table([_arm(result) for result in results], "")]
    for baseline, *others in families:
        if baseline.arm.example.settings:
            runs = [run for result in (baseline, *others) for run in result.arm.runs]
            rows = [*_setup(baseline.arm.example), *_hardware(runs)]
            blocks.append(Table(["", "value"], rows, f"The setup of {baseline.arm.label}", folded=True))
    return blocks


def _arm(result: ArmResult) -> dict[str, str]:
    arm, run = result.arm, result.arm.example
    edit = run.ramp.start if run.ramp and run.ramps_out else arm.edit
    what = ". ".join(_SITES.get(site, site) for site in edit.sites) + ("" if edit.is_none else f": {edit}")
    what += f". It is ramped out after step {run.ramp.after + 1}" if run.ramp and run.ramps_out else ""
    flags = entry.arm_flags if (entry := arm.example.entry) and entry.is_named else []
    return {
        "arm": arm.label,
        "baseline": arm.baseline.label if arm.baseline else "",
        "edit": what if run.settings else "",
        "its own flags": shlex.join(redacted(flags)),
    }


def _setup(run: Run) -> Iterator[tuple[str, str]]:
    known = {
        name: redacted(" ".join(map(str, value)) if isinstance(value, list) else value)
        for name, value in (run.settings | {"load": run.origin.path}).items()
        if value
    }

    def described(**phrases: str) -> list[str]:
        return [phrase.format(known[name]) for name, phrase in phrases.items() if name in known]

    model = [f"{run.parameters:,} parameters"] if run.parameters else []
    model += described(
        num_layers="{} layers",
        hidden_size="width {}",
        num_attention_heads="{} heads",
        num_experts="{} experts",
    )
    data = described(
        mock_data="Megatron's mock data, which is not text",
        data_path="{}",
        train_data_path="training on {}",
        valid_data_path="validation on {}",
        data_args_path="the blend in {}",
        per_split_data_args_path="the blends in {}",
        split="split {}",
        tokenizer_type="{}",
        tokenizer_model="{}",
    )
    training = [f"{run.last_step:,} steps"] if run.last_step else []
    training += described(
        global_batch_size="batches of {} sequences",
        seq_length="{} tokens a sequence",
        optimizer="{}",
        lr_decay_style="{} learning rate",
        params_dtype="{}",
        load=f"from step {run.origin.step} of {{}}" if run.origin.step else "from the weights in {}",
    )
    for title, parts in (("Model", model), ("Data", data), ("Training", training)):
        yield title, _shortened(", ".join(parts)) or "Not logged"


def _hardware(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    machines = (run.hardware for run in runs if run.hardware)
    found = {f"{x['ranks']} × {x['device']}, on {counted(x['nodes'], 'node')}" for x in machines}
    yield "Hardware", "; ".join(sorted(found)) or "Not recorded"


def _shortened(text: str, longest: int = 600) -> str:
    """Cut out the middle of a long text. A blend can list a thousand files."""
    return text if len(text) <= longest else f"{text[: longest // 2]} … {text[-longest // 2 :]}"
