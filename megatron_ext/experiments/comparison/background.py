"""Tell a reader who did not run the A/B what was compared, and what each column means."""

import re
import shlex
from collections.abc import Iterator, Sequence

from ...analysis.evaluation.results import CONFIDENCE
from ...analysis.report.page import Block, Table
from ...geometry.edit import NONE, RESIDUAL_ATTN, RESIDUAL_MLP, VALUE_EXCLUDE_SELF, VALUE_FULL
from ..runs import Run
from .study import ArmResult

_THE_EDIT = (
    "Each layer of a transformer adds an update to what a token already holds. "
    "Part of that update points along "
    "a vector that the token has anyway, and only rescales it. An edit scales this parallel part during "
    "training, by default to zero, and adds no parameters. An arm is one way to train. Every arm is trained "
    "with the same seeds, and is compared with the baseline seed by seed, so that most of the luck cancels."
)
_SITES = {
    NONE: "No edit",
    VALUE_FULL: "Edits attention's output along the token's own value",
    VALUE_EXCLUDE_SELF: "Edits what attention gathers from other tokens, along the token's own value",
    RESIDUAL_ATTN: "Edits attention's update along the residual stream",
    RESIDUAL_MLP: "Edits the MLP's update along the residual stream",
}
COLUMNS = {
    "seeds": "The runs that are compared. A seed fixes the first weights and the order of the data.",
    "loss": "The mean over seeds, in nats a token. Lower is better.",
    "loss change": "The arm's loss minus the baseline's, after equal tokens. Below zero is better.",
    "at equal cost": "The same after equal time, when the slower of the two has seen fewer tokens.",
    "tokens to match": (
        "The share of the baseline's tokens that the arm needs to reach the baseline's last loss."
    ),
    "step time": "How much longer the arm takes than the baseline for the same tokens.",
    "zero-shot": (
        "The mean score on the tasks, which the model was not trained for. Higher is better for an accuracy."
    ),
    "score change": (
        "The arm's score minus the baseline's, ± the wider of two intervals: over seeds and over examples."
    ),
    "±": f"Half of the {CONFIDENCE:.0%} confidence interval. A change that is smaller than it may be luck.",
}
VERDICTS = (
    "An arm helps if the whole interval of its loss change is below zero, at equal tokens and at equal cost. "
    "It hurts if the interval is above zero at equal cost. Otherwise these runs cannot tell. A verdict holds "
    "for this model, data and length of training, and may not hold for others."
)
LOSS_PICTURE = (
    "Left: the loss during training, as the mean over seeds. Right: each arm minus its baseline, so an arm "
    "is better where it is below the grey line. Dots are single seeds, "
    f"and bands are {CONFIDENCE:.0%} intervals."
)
RATES_PICTURE = "Means over seeds. A rate at which a seed diverged has no point."
GEOMETRY_PICTURE = (
    "The parallel ratio is the length of an update's parallel part over that of the rest, before any edit. "
    "The self-attention weight is how much a token attends to itself. Means over layers and seeds."
)


def what_was_compared(results: Sequence[ArmResult], families: Sequence[Sequence[ArmResult]]) -> list[Block]:
    arms = [[x.arm.label, *_arm(x)] for x in results]
    blocks: list[Block] = [_THE_EDIT, Table(["arm", "held against", "edit", "its own flags"], arms)]
    for family in families:
        baseline = family[0]
        if baseline.arm.example.settings:
            rows = [*_setup(baseline.arm.example), *_hardware([run for x in family for run in x.arm.runs])]
            blocks.append(Table(["", f"the baseline, {baseline.arm.label}"], rows))
    return blocks


def _arm(result: ArmResult) -> list[str]:
    arm, run = result.arm, result.arm.example
    edit = run.ramp.start if run.ramp and run.ramps_out else arm.edit
    what = ". ".join(_SITES.get(site, site) for site in edit.sites) + ("" if edit.is_none else f": {edit}")
    what += f". It is ramped out after step {run.ramp.after + 1}" if run.ramp and run.ramps_out else ""
    flags = entry.arm_flags if (entry := arm.example.entry) and entry.is_named else []
    return [
        arm.baseline.label if arm.baseline else "",
        what if arm.example.settings else "",
        shlex.join(flags),
    ]


def _setup(run: Run) -> Iterator[tuple[str, str]]:
    known = {
        name: " ".join(re.findall(r"'(.*?)'", value)) if value.startswith("['") else value
        for name, value in run.settings.items()
        if value not in ("None", "False", "[]")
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
        pretrained_checkpoint="from the weights in {}",
        load=f"from step {run.start} of {{}}",
    )
    for title, parts in (("Model", model), ("Data", data), ("Training", training)):
        yield title, _shortened(", ".join(parts)) or "Not logged"


def _hardware(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    found = {
        "{ranks} × {device}, on {nodes} node".format(**x) + "s" * (x["nodes"] > 1)
        for x in (r.hardware for r in runs)
        if x
    }
    yield "Hardware", "; ".join(sorted(found)) or "Not recorded"


def _shortened(text: str, longest: int = 600) -> str:
    """A blend can name a thousand files."""
    return text if len(text) <= longest else f"{text[: longest // 2]} … {text[-longest // 2 :]}"
