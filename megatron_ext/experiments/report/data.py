"""Convert a comparison's results to the JSON of `results.json`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..comparison.paired import Paired
from ..comparison.study import ArmResult, Judged
from ..decision import Decision
from ..ladder.trend import Size, Trend
from .figures import geometry_over_training
from .health import health_of
from .probed import probe_data
from .wording import decision_card, trend_sentence, verdict_sentence


def _stored(paired: Paired | None) -> dict[str, Any] | None:
    return None if paired is None else asdict(paired)


def decision_data(decision: Decision) -> dict[str, Any]:
    won, pairs = decision.pairs_won
    return {
        "arm": decision.name,
        "action": decision.action,
        "figures_of": decision.result.arm.label,
        "pairs": pairs,
        "pairs_won": won,
        "next": asdict(decision.next),
        "text": decision_card(decision).as_text(),
    }


def arm_data(result: ArmResult, has_rates: bool) -> dict[str, Any]:
    arm, contrast, against = result.arm, result.contrast, result.against
    cost, verdict = (result.cost, result.verdict) if isinstance(result, Judged) else (None, None)
    step, jump = contrast.step(arm), against and against.jump()
    return {
        "label": arm.label,
        "name": arm.name,
        "baseline": arm.baseline and arm.baseline.label,
        "edit": (arm.example.edit_at(step) if arm.example.ramp and step else arm.edit).to_dict(),
        "step": step,
        "tokens": contrast.tokens,
        "runs": {seed: str(run.folder) for seed, run in result.runs.items()},
        "progress": {str(run.folder): run.progress() for run in arm.runs},
        "loss": _stored(result.loss()),
        "baseline_loss": _stored(against.mean_loss(against.baseline) if against else None),
        "loss_difference": _stored(against.loss_difference() if against else None),
        "equal_cost_difference": _stored(
            cost.difference() if cost and cost.is_readable(cost.least) else None
        ),
        "tokens_to_match": _stored(against.tokens_to_match() if against else None),
        "tokens_to_match_is_bound": against and against.matches_before_validation,
        "step_time_ratio": _stored(cost.measured if cost else None),
        "step_time_ratio_used": cost and cost.ratio,
        "jump": jump and {"loss": jump[0], "recovered": jump[1]},
        "zero_shot": {
            name: {
                "score": _stored(contrast.zero_shot(arm, name)),
                "difference": _stored(against.zero_shot_difference(name) if against else None),
                "example_margin": against and against.zero_shot_example_margin(name),
            }
            for name in contrast.zero_shot_names
        },
        "loss_curve": {step: loss.mean for step, x in result.steps.items() if (loss := result.loss(x))},
        "probe": probe_data(result),
        "geometry": geometry_over_training(result),
        "verdict": verdict and verdict.word,
        "verdict_reason": verdict and verdict.reason and verdict.reason.why.name.lower(),
        "verdict_sentence": verdict_sentence(result) if isinstance(result, Judged) else None,
        "seeds_needed": verdict and verdict.seeds_needed,
        "rates": _rates_data(result) if has_rates else None,
        "health": health_of(result),
    }


def _rates_data(result: ArmResult) -> dict[str, Any]:
    choice = result.contrast.choices[result.arm]
    return {
        "best": choice.best(),
        "losses": {f"{rate:g}": choice.mean_loss(rate) for rate in result.arm.by_rate},
        "difference_at_baselines_rate": _stored(result.difference_at_baselines_rate()),
    }


def size_data(size: Size, trends: Sequence[Trend]) -> dict[str, Any]:
    return {
        "name": size.name,
        "parameters": size.baseline.arm.example.parameters,
        "tokens": size.baseline.contrast.tokens,
        "flops": size.compute,
        "arms": [result.arm.label for result in (size.baseline, *size.results)],
        "multipliers": {
            x.name: asdict(x.multipliers[size.name]) for x in trends if size.name in x.multipliers
        },
    }


def trend_data(trend: Trend) -> dict[str, Any]:
    forecast = trend.forecast
    return {
        "arm": trend.name,
        "sentence": trend_sentence(trend),
        "sizes_left_out": trend.left_out,
        "multiplier": trend.scaling and asdict(trend.scaling.multiplier()),
        "is_gain": trend.is_gain,
        "with_size": trend.with_size,
        "along_a_run": trend.along_a_run,
        "target_flops": trend.target,
        "forecast": forecast and {"multiplier": asdict(forecast[0]), "loss_change": asdict(forecast[1])},
    }
