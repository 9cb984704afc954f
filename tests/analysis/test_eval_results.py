import json
import statistics

import pytest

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
        ("a", "acc", "base", "none", "50.00 ± 56.58", ""),
        ("", "", "new", "value-full", "75.00 ± 49.00", "+25.00 ± 49.00"),
        ("b", "acc", "base", "none", "50.00 ± 98.00", ""),
        ("", "", "new", "value-full", "50.00 ± 98.00", "+0.00 ± 0.00"),
        ("mean", "", "base", "none", "50.00 ± 56.58", ""),
        ("", "", "new", "value-full", "62.50 ± 54.78", "+12.50 ± 24.50"),
    ]


def test_scores_on_different_prompts_are_not_paired():
    result = evaluation(prompts="other")
    assert result.difference(result.rows[1]).stderr is None


def test_a_stored_result_reads_back(tmp_path):
    evaluation().save(str(path := tmp_path / "scores.json"))
    assert Evaluation.load(str(path)) == evaluation()
    stored = json.loads(path.read_text())
    assert stored["rows"][1]["summary"]["mean"]["difference"] == {"value": 0.125, "stderr": 0.125}
    for text, message in [
        (json.dumps(stored | {"version": 2}), "Upgrade dirgeo"),
        (json.dumps(stored | {"rows": [{}]}), "damaged"),
        ("[]", "not a result"),
        ("{", "not a result"),
    ]:
        path.write_text(text)
        with pytest.raises(DirgeoError, match=message):
            Evaluation.load(path)
