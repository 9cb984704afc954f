"""What a report advises, on simulated runs, and what its figures show."""

import math
from dataclasses import replace

import pytest

from megatron_ext.analysis.report.page import Picture
from megatron_ext.experiments.comparison.study import Study
from megatron_ext.experiments.decision import Ground, Price, Step, decisions_of
from megatron_ext.experiments.ladder.reach import Target
from megatron_ext.experiments.ladder.trend import sizes_of, trends_of
from megatron_ext.experiments.report.findings import findings_of
from megatron_ext.experiments.report.wording import decision_card
from megatron_ext.run_record import Ending
from tests.experiments.simulated import run
from tests.experiments.test_ladder import FIVE, ladder
from tests.experiments.test_verdict import GAINS, arms, damaged, sweep

ADOPT, REJECT, MORE = "adopt", "reject", "run more"
EARLY = {"steps": [250, 500]}
CASES = {
    "gain": (arms(seconds=1.01), ADOPT, Step.SIZES),
    "loss": (arms([-gain for gain in GAINS]), REJECT, Step.NOTHING),
    "too slow": (arms(seconds=1.25), REJECT, Step.NOTHING),
    "tie": (arms([0.0003, -0.0002, 0]), REJECT, Step.NOTHING),
    "noise": (arms([0, 0.02, 0.04]), MORE, Step.SEEDS),
    "noise about zero": (arms([-0.004, 0, 0.004]), MORE, Step.SEEDS),
    "one seed": (arms([0.1]), MORE, Step.SEEDS),
    "noisy times": (arms(seconds=[1, 1, 1.4]), MORE, Step.COST),
    "noisy times that cannot undo it": (arms(seconds=[0.8, 1, 1.02]), ADOPT, Step.SIZES),
    "running": (arms(base=EARLY, is_running=True, **EARLY), MORE, Step.WAIT),
    "interrupted": (damaged(arms(), ["value-full-0.1-2"], steps=[100]), MORE, Step.FINISH),
    "not begun": (arms(steps=[]), MORE, Step.FINISH),
    "diverged": (damaged(arms(), ["none-0.1-2"], ending=Ending.DIVERGED), MORE, Step.RATE),
    "another rate": (arms(rate=1.0), MORE, Step.REPEAT),
    "edge": (sweep({"none": {1: 3.2, 2: 3.0}, "value-full": {1: 3.1, 2: 2.9}}), MORE, Step.RATE),
    "ladder": (ladder(lambda compute: 1.5, computes=FIVE), ADOPT, Step.NOTHING),
    "ladder that loses": (ladder(lambda compute: 0.7), REJECT, Step.NOTHING),
    "ladder that fades": (ladder(lambda x: 1.5 * (x / 1e18) ** -0.08), MORE, Step.SIZES),
    "ladder of two": (ladder(lambda compute: 1.5, computes=(1e18, 8e18)), MORE, Step.SIZES),
    "ladder without a fit": (ladder(lambda compute: 1.5, exponent=0.001), MORE, Step.SIZES),
    "ladder of one seed": (ladder(lambda compute: 1.5, seeds=1), MORE, Step.SEEDS),
}


def decisions(runs, target="10x"):
    study = Study(runs)
    return decisions_of(study, trends_of(sizes_of(study), Target.parse(target)))


@pytest.mark.parametrize("case", CASES)
def test_each_outcome_has_its_decision_and_its_next_step(case):
    runs, action, step = CASES[case]
    [decision] = decisions(runs)
    assert (decision.action, decision.next.step) == (action, step)
    assert ("Price:" in decision_card(decision).as_text()) == (step not in (Step.NOTHING, Step.COST))


def test_the_price_counts_the_runs_the_tokens_and_the_hours_still_to_come():
    def following(case, **options):
        return decisions(CASES[case][0], **options)[0].next

    # A run has 1,000 tokens, and each takes a second.
    assert following("one seed").price == Price(4, 4000, pytest.approx(4000 / 3600))
    assert following("running").price == Price(6, 3000, pytest.approx(3000 / 3600))
    assert following("edge").rate == 4 and following("diverged").rate == 0.05
    far = following("ladder", target="1e23")
    assert far.sizes == [pytest.approx(1.25e21 / FIVE[-1])]
    assert far.price == Price(
        6, pytest.approx(6000 * math.sqrt(far.sizes[0])), pytest.approx(6000 * far.sizes[0] / 3600)
    )


def test_a_card_has_the_gain_and_the_cost_with_their_intervals_and_the_pairs_won():
    [decision] = decisions(arms([0.05, 0.06, -0.01], [1.01, 1.02, 1.03]))
    assert [tuple(fact) for fact in decision_card(decision).facts][:2] == [
        ("Loss change", "-0.033", "-0.127 to +0.061"),
        ("Cost in step time", "+2.0%", "-0.5% to +4.5%"),
    ]
    assert decision.pairs_won == (2, 3)
    assert not decision_card(decisions(CASES["another rate"][0])[0]).facts


def test_a_card_shows_the_cost_that_the_verdict_counted():
    [decision] = decisions(arms([0.05, 0.06, -0.01], [1.01, 1.02, 1.09]))
    assert tuple(decision_card(decision).facts[1])[1:] == ("+2.0%", "mean +4.0%, -6.8% to +14.8%")


def test_a_card_speaks_of_the_same_time_only_if_it_knows_the_cost():
    known, unknown = (
        decision_card(*decisions(CASES[case][0])).as_text()
        for case in ("gain", "noisy times that cannot undo it")
    )
    assert "in the same time" in known and "in the same time" not in unknown
    assert "even at the worst measured slowdown" in unknown


def test_the_best_arm_comes_first():
    others = [
        run(site, seed, last + seed / 1e4)
        for site, last in (("residual-mlp", 3.1), ("residual-attn", 2.8))
        for seed in range(3)
    ]
    found = decisions([*arms(), *others])
    assert [(x.name, x.action, x.ground) for x in found] == [
        ("residual-attn", ADOPT, Ground.VERDICT),
        ("value-full", ADOPT, Ground.VERDICT),
        ("residual-mlp", REJECT, Ground.VERDICT),
    ]


def figures(runs):
    sections = findings_of(Study(runs)).sections
    return [x.figure for section in sections for x in section.blocks if isinstance(x, Picture)]


@pytest.mark.parametrize(
    "case", ["not begun", "diverged", "edge", "ladder without a fit", "ladder of one seed"]
)
def test_no_panel_is_empty(case):
    runs = [
        replace(x, curves=x.curves | {"dirgeo/mlp-parallel-ratio/layer-00": {1: 1}}) for x in CASES[case][0]
    ]
    for axes in (axes for figure in figures(runs) for axes in figure.axes):
        assert any(len(line.get_ydata()) for line in axes.lines if line.get_marker() != "None")


def test_an_arm_has_one_colour_in_every_figure():
    runs = ladder(lambda compute: 1.5)
    other = replace(runs[-1].edit, scope="joint")
    # It lacks the smallest size, so the sizes' figures have different arms.
    runs += [replace(x, edit=other, folder=x.folder / "joint") for x in runs[6:] if not x.edit.is_none]
    lines = (line for figure in figures(runs) for axes in figure.axes for line in axes.lines)
    styles = {(x.get_label().split(" (hidden")[0], x.get_color()) for x in lines if x.get_label()[0] == " "}
    assert len(styles) == len(dict(styles)) == len({colour for _, colour in styles}) == 3
