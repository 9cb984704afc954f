import json
import statistics

import numpy as np
import pytest
from scipy.stats import binom, multinomial

from megatron_ext import DirgeoError, Edit
from megatron_ext.analysis.evaluation.results import Evaluation, Row, Score
from megatron_ext.analysis.evaluation.table import table_rows


def score(examples, prompts="same"):
    stderr = statistics.stdev(examples) / len(examples) ** 0.5
    return Score("acc", statistics.fmean(examples), stderr, 0, len(examples), prompts, {}, examples)


def evaluation(prompts="same"):
    first = Row("base", Edit("none"), "float32", {"a": score([1, 1, 0, 0]), "b": score([1, 0])})
    second = Row(
        "new", Edit("value-full"), "float32", {"a": score([1, 1, 1, 0], prompts), "b": score([1, 0])}
    )
    return Evaluation([first, second], {"mean": {"a": 0.5, "b": 0.5}}, {})


def test_the_table_has_scores_the_mean_and_paired_differences():
    assert table_rows(evaluation()) == [
        ("a", "acc", "base", "none", "50.00 (15.35 to 84.65)", ""),
        ("", "", "new", "value-full", "75.00 (28.95 to 96.05)", "+25.00 (-38.32 to +71.65)"),
        ("b", "acc", "base", "none", "50.00 (9.99 to 90.01)", ""),
        ("", "", "new", "value-full", "50.00 (9.99 to 90.01)", "+0.00 (-69.30 to +69.30)"),
        ("mean", "", "base", "none", "50.00 (23.54 to 76.46)", ""),
        ("", "", "new", "value-full", "62.50 (32.00 to 85.10)", "+12.50 (-34.43 to +54.27)"),
    ]


@pytest.mark.parametrize("count", [10, 40])
def test_an_interval_holds_the_true_accuracy_also_near_0_and_1(count):
    """Exactly, by the binomial distribution. At 10 examples, 0 ± 0 would miss an accuracy of 5% mostly."""
    estimates = [score([1] * right + [0] * (count - right)).estimate for right in range(count + 1)]
    assert all(0 <= x.interval[0] <= x.value <= x.interval[1] <= 1 and x.stderr > 0 for x in estimates)
    coverage = [
        sum(
            binom.pmf(right, count, p)
            for right, x in enumerate(estimates)
            if x.interval[0] <= p <= x.interval[1]
        )
        for p in np.linspace(0.01, 0.99, 50)
    ]
    assert min(coverage) > 0.92 and statistics.fmean(coverage) < 0.975


@pytest.mark.parametrize(("gain", "loss"), [(0.05, 0.0), (0.1, 0.1), (0.4, 0.05)])
def test_a_paired_interval_holds_the_true_difference(gain, loss):
    count, coverage = 12, 0
    for gained in range(count + 1):
        for lost in range(count + 1 - gained):
            same = [0] * (count - gained - lost)
            low, high = (
                score([1] * gained + [0] * lost + same)
                .minus(score([0] * gained + [1] * lost + same))
                .interval
            )
            chance = multinomial.pmf([gained, lost, len(same)], count, [gain, loss, 1 - gain - loss])
            coverage += chance * (low <= gain - loss <= high)
    assert coverage > 0.93


def test_scores_on_different_prompts_are_not_paired():
    result = evaluation(prompts="other")
    assert result.difference(result.rows[1]).stderr is None


def test_a_stored_result_reads_back(tmp_path):
    evaluation().save(str(path := tmp_path / "scores.json"))
    assert Evaluation.load(str(path)) == evaluation()
    stored = json.loads(path.read_text())
    assert stored["rows"][1]["summary"]["mean"]["difference"] == {
        "value": 0.125,
        "stderr": 0.125,
        "interval": pytest.approx([-0.3444, 0.5427], abs=1e-4),
    }
    for text, message in [
        (json.dumps(stored | {"version": 2}), "Upgrade dirgeo"),
        (json.dumps(stored | {"rows": [{}]}), "damaged"),
        ("[]", "not a result"),
        ("{", "not a result"),
    ]:
        path.write_text(text)
        with pytest.raises(DirgeoError, match=message):
            Evaluation.load(path)
