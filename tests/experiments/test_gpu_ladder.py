"""examples/gpu_ladder, shrunk by its own rehearsal.yaml."""

import importlib
import json
import os
import re
import shutil
import sys
import tarfile

import pytest

from megatron_ext.cli.main import main
from megatron_ext.experiments import processes
from megatron_ext.experiments.reading import launches_of
from tests.support.ranks import ROOT

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples/gpu_ladder"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    yield importlib.import_module("run")
    del sys.modules["run"], sys.modules["python_text"]


def test_a_ladder_that_is_cut_short_reports_and_continues_from_its_records_alone(
    example, tmp_path, monkeypatch, forked_runs
):
    records = tmp_path / "records.tar.gz"

    def run(work, characters=1_000_000):
        options = f"--characters {characters} --rates 1e-3 1e-2 --records {records}".split()
        monkeypatch.setattr(sys, "argv", ["run.py", str(work), "--config", str(EXAMPLE / "rehearsal.yaml")])
        sys.argv += options
        example.main()
        return (work / "summary.txt").read_text(encoding="utf-8")

    def cut_in_the_largest_size(folder, *args):
        if folder.name == "d-value-full":
            raise KeyboardInterrupt
        return goes_on(folder, *args)

    def killed_after_a_save(flags):
        from megatron_ext.training.recorder import Recorder

        if "/d-value-full/" in " ".join(flags):
            Recorder.on_checkpoint_saved = lambda *_: os.kill(os.getpid(), 9)

    first, goes_on = tmp_path / "first", processes._goes_on
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(processes, "_goes_on", cut_in_the_largest_size)
        patch.setattr(forked_runs, "before", staticmethod(killed_after_a_save))
        run(first)
    summary = (first / "summary.txt").read_text(encoding="utf-8")
    print(summary)
    assert "as much compute as value-full" in summary and "It leaves out d" in summary
    assert summary.count("Measured: none.") == 4, "half a run is no test of the forecast for a whole one"
    assert "with zero-output" in summary and (first / "report/report.html").exists()
    with tarfile.open(records) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".distcp", ".bin"))]
    shutil.rmtree(first)

    with pytest.raises(SystemExit, match="not those that the earlier runs trained on"):
        run(tmp_path / "other text", characters=900_000)
    summary = run(second := tmp_path / "second")
    print(summary)
    launches = {folder.name: len(launches_of(folder)) for folder in (second / "ladder").glob("?-*")}
    assert launches.pop("d-value-full") == 2
    assert len(launches) == 4 * 3 * 2 + 2 - 1 and {n for name, n in launches.items() if name[0] != "d"} == {1}
    whole, forecast = (json.loads((second / x / "results.json").read_bytes()) for x in ("report", "forecast"))
    assert all(x == "is finished" for arm in whole["arms"] for x in arm["progress"].values())
    assert [size["name"] for size in forecast["sizes"]] == ["a", "b", "c"]
    assert forecast["trends"][0]["target_flops"] == pytest.approx(whole["sizes"][-1]["flops"])
    assert "Compute multiplier of value-full at d" in summary and "It leaves out d" not in summary
    assert len(re.findall(r"Measured: [-+]\S+ ± ", summary)) == 2


def test_the_full_size_passes_the_checks_of_a_launch(
    example, tmp_path, monkeypatch, capsys, forked_rehearsal
):
    monkeypatch.chdir(tmp_path)
    example.write_corpus(example.CORPUS, 2_000_000)
    assert main(["ab", "--config", str(EXAMPLE / "ladder.yaml"), "--dry-run", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["runs_to_train"] == 4 * 3 * 3
    assert planned["tokens_to_train"] == 9 * (300 + 600 + 1380 + 3000) * 32 * 512
