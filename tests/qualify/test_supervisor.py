"""What one stage's trouble costs, and what the report then says."""

import json
import sys
import time

import psutil
import pytest

from megatron_ext.cli.shared import console
from megatron_ext.qualify.report import Report
from megatron_ext.qualify.stages import Result, Stage, Status
from megatron_ext.qualify.supervisor import Workers, run_stages

PASSED, FAILED, NOT_MEASURED = Status.PASSED, Status.FAILED, Status.NOT_MEASURED


def around(trouble, *arguments, **options):
    return Stage(trouble, "tests.qualify.fake_stages:around", (trouble, *arguments), **options)


def run(stages, folder, seconds=600, **settings):
    report = Report(folder, [stage.name for stage in stages], console)
    settings = Workers(**{"python": [sys.executable], "jobs": 2, "require_gpu": False} | settings)
    run_stages(stages, report, time.monotonic() + seconds, settings)
    return json.loads(report.json_path.read_text())


def statuses(report):
    return {name: [c["status"] for c in stage["checks"].values()] for name, stage in report["stages"].items()}


def test_trouble_costs_only_its_own_stage(tmp_path):
    report = run([around("crashes"), around("is killed"), around("raises")], tmp_path)
    assert statuses(report) == {
        "crashes": [PASSED, FAILED, NOT_MEASURED],
        "is killed": [PASSED, NOT_MEASURED, NOT_MEASURED],
        "raises": [PASSED, FAILED, PASSED],
    }
    assert (report["version"], report["verdict"]["exit_status"]) == (1, 1)
    table, log = (tmp_path / "qualify.txt").read_text(), (tmp_path / "qualify.log").read_text()
    assert "Segmentation fault" in table and "RuntimeError: broken kernel\n" in table
    assert "with a long explanation" in log and "fake_stages.py" in log


@pytest.mark.slow
def test_a_hang_is_cut_with_its_children_and_leaves_later_stages_their_time(tmp_path):
    note, started = tmp_path / "child", time.monotonic()
    report = run([around("hangs", str(note)), around("raises", timed=True)], tmp_path, seconds=40)
    assert time.monotonic() - started < 40
    # An error while timing says nothing about correctness.
    assert statuses(report) == {
        "hangs": [PASSED, NOT_MEASURED, NOT_MEASURED],
        "raises": [PASSED, NOT_MEASURED, PASSED],
    }
    assert report["stages"]["hangs"]["checks"]["after"]["detail"] == "cut at the stage's limit of 20 s"
    assert report["verdict"]["exit_status"] == 3
    assert "in hangs" in (tmp_path / "qualify.log").read_text()
    child = int(note.read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_stage_that_never_starts_is_cut(tmp_path):
    report = run(
        [around("raises")], tmp_path, 0.3, python=[sys.executable, "-c", "import time; time.sleep(60)"]
    )
    assert statuses(report) == {"raises": [NOT_MEASURED]}
    assert report["stages"]["raises"]["seconds"] < 30


@pytest.mark.parametrize(
    ("found", "gpu", "verdict", "exit_status"),
    [
        ([PASSED, Status.MEASURED], "H100", "passed", 0),
        ([PASSED, Status.MEASURED, Status.UNAVAILABLE], "H100", "passed", 0),
        ([PASSED, Status.MEASURED, Status.UNAVAILABLE], None, "passed on a CPU", 0),
        ([PASSED, Status.MISSED], "H100", "missed target", 4),
        ([PASSED, Status.MISSED, NOT_MEASURED], "H100", "incomplete", 3),
        ([Status.UNAVAILABLE], "H100", "incomplete", 3),
        ([FAILED, Status.MISSED, NOT_MEASURED], "H100", "failed", 1),
    ],
)
def test_the_verdict_on_disk_is_true_after_every_result(tmp_path, found, gpu, verdict, exit_status):
    report = Report(tmp_path, ["stage"], console)
    report.machine = {"gpu": gpu, "kernels": "Triton", "versions": {}}
    report.plan("stage", found)
    for status in found:
        assert json.loads(report.json_path.read_text())["verdict"]["name"] in ("incomplete", "failed")
        report.record("stage", status, Result(status, "detail"))
    stored = json.loads(report.json_path.read_text())["verdict"]
    assert (stored["name"], stored["exit_status"]) == (verdict, exit_status)
    assert f"Verdict: {verdict}." in report.table_path.read_text()
    assert ("the targets are met" in stored["meaning"]) == (found == [PASSED, Status.MEASURED])
