"""What a release stored still opens, whole, and gives the results that the release gave."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from megatron_ext import Edit
from megatron_ext.analysis.evaluation import Evaluation
from megatron_ext.analysis.sweep import measure
from megatron_ext.cli.main import main
from megatron_ext.hf import load_model
from megatron_ext.info.paths import describe
from tests.convert.conversions import ForkedVerifier, export
from tests.released.record import AB, COMMANDS, PREPROCESS, TRAINING
from tests.support.training import Trainer, read_curves

EDIT = Edit(["value-exclude-self", "residual-mlp"], 0.25, scope="joint")
IDS = torch.arange(14)[None]


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name, autouse=True
)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path / "stored", filter="data")
    with chdir(tmp_path / "stored"):
        yield Path.cwd()


class ReleasedTrainer(Trainer):
    def arguments(self, *flags):
        return f"{TRAINING} {' '.join(flags)} --tensorboard-dir board".split(), Path("board")


def assert_holds(new, old, path=""):
    """Whatever `old` says, `new` says too."""
    if isinstance(old, dict):
        # A sentence's wording may improve, and an interval over the examples is no longer ever empty.
        for key in old.keys() - {"versions", "verdict_sentence", "example_margin"}:
            assert_holds(new[key], old[key], f"{path}/{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{path}/{index}")
    else:
        assert new == (pytest.approx(old, rel=1e-4, abs=1e-5) if isinstance(old, float) else old), path


def test_preprocessing_writes_the_same_bytes():
    assert main(f"{PREPROCESS} again".split()) == 0
    for suffix in ("bin", "idx"):
        again, released = (Path(f"{name}_text_document.{suffix}") for name in ("again", "tokens"))
        assert again.read_bytes() == released.read_bytes()


@pytest.mark.parametrize(
    ("run", "flags"), [("none", ""), ("edited", ""), ("zero", "--deepspeed --deepspeed_config zero.json")]
)
def test_a_checkpoint_resumes_with_its_edit_its_optimizer_and_its_data(run, flags):
    resumed = ReleasedTrainer(None, ".")(f"--load runs/{run}/checkpoints --ckpt-step 2", flags)
    released = read_curves(Path("runs", run, "tensorboard"))
    assert resumed.losses == pytest.approx([released["lm loss"][step] for step in (3, 4)], abs=1e-5)
    assert resumed.grad_norms == pytest.approx([released["grad-norm"][step] for step in (3, 4)], rel=1e-4)
    assert "dirgeo: WARNING" not in resumed.log


def test_info_opens_all_that_was_stored():
    run, export, imported = (describe(Path(x)) for x in ("runs/edited", "runs/edited/hf", "imported"))
    assert (run["step"], run["tokens"], run["family"]) == (4, 4 * 2 * 32, "Llama")
    assert all(Edit.from_dict(x["edit"]) == EDIT and x["family"] == "Llama" for x in (run, export, imported))
    assert describe(Path("tokens_text_document"))["documents"] == 100
    if Path("ab").exists():
        assert [each["step"] for each in describe(Path("ab"))["runs"].values()] == [4] * 4
        ramped = describe(Path("runs/ramped/checkpoints/iter_0000004"))
        assert ramped["edit"]["parallel_scale"] == 0.5 and "runs/none" in ramped["parent"]["source"]


def needs(path):
    if not Path(path).exists():
        pytest.skip(f"this release stored no {path}")


def test_a_checkpoint_in_mid_ramp_goes_on_with_its_ramp():
    needs("runs/ramped")
    resumed = ReleasedTrainer(None, ".")("--load runs/ramped/checkpoints --ckpt-step 3")
    released = read_curves(Path("runs/ramped/tensorboard"))
    assert resumed.losses == pytest.approx([released["lm loss"][4]], abs=1e-5)
    assert resumed.grad_norms == pytest.approx([released["grad-norm"][4]], rel=1e-4)


def test_a_finished_ab_trains_nothing_and_gives_its_results_again(undrawn, forked_rehearsal, monkeypatch):
    needs("ab")
    monkeypatch.setattr("megatron_ext.convert.Verifier", ForkedVerifier)

    def results():
        """The folder has moved since the release wrote its runs' paths."""
        return json.loads(re.sub(r'"/[^"]*/ab/', '"ab/', Path("ab/results.json").read_text()))

    released = results()
    # 915f326 counted the cost from step times that disagree between the seeds. These are no longer used.
    for arm in released["arms"]:
        del arm["equal_cost_difference"], arm["seeds_needed"]
    Path("ab/results.json").unlink()
    logs = {path: path.read_bytes() for path in Path("ab").glob("*/train.log")}
    assert main(AB.split()) == 0
    assert len(logs) == 4 and all(path.read_bytes() == log for path, log in logs.items())
    assert_holds(results(), released)


def test_an_import_trains():
    result = ReleasedTrainer(None, ".")(Path("imported/flags.txt").read_text(), "--train-iters 1")
    assert f"edit: {EDIT}" in result.log and "dirgeo: WARNING" not in result.log


@pytest.mark.parametrize("checkpoint", ["runs/edited/checkpoints", "imported"])
def test_a_checkpoint_exports_the_same_model(checkpoint):
    assert export(checkpoint, "again").edit == EDIT
    torch.testing.assert_close(*(load_file(f"{x}/model.safetensors") for x in ("again", "runs/edited/hf")))


@torch.no_grad()
def test_an_export_computes_the_same_with_its_own_code_and_with_todays(private_code_cache):
    with_its_own = AutoModelForCausalLM.from_pretrained("runs/edited/hf", trust_remote_code=True)
    assert not type(with_its_own).__module__.startswith("megatron_ext")
    torch.testing.assert_close(load_model("runs/edited/hf")(IDS).logits, with_its_own(IDS).logits)


@torch.no_grad()
def test_a_refreshed_export_computes_the_same_and_has_todays_classes(private_code_cache):
    before = AutoModelForCausalLM.from_pretrained("runs/edited/hf", trust_remote_code=True)
    weights = Path("runs/edited/hf/model.safetensors").read_bytes()
    assert main(["refresh", "runs/edited/hf"]) == 0
    after = AutoModelForSequenceClassification.from_pretrained("runs/edited/hf", trust_remote_code=True)
    torch.testing.assert_close(after.model(IDS)[0], before.model(IDS)[0])
    assert Path("runs/edited/hf/model.safetensors").read_bytes() == weights


def test_scores_open_and_come_out_the_same():
    released = json.loads(Path("runs/edited/zero-shot.json").read_text())
    assert_holds(Evaluation.load("runs/edited/zero-shot.json").to_dict(), released)
    assert main(["eval", "runs/edited/hf", "--tasks", "quiz.jsonl", "--output", "again.json"]) == 0
    assert_holds(json.loads(Path("again.json").read_text())["rows"], released["rows"])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_report_has_all_that_the_released_one_had(name, undrawn):
    released = json.loads(Path(f"{name}.json").read_text())
    Path("sweep.progress.json").unlink()
    assert main(f"{COMMANDS[name]} --output {name}".split()) == 0
    assert_holds(json.loads(Path(name, "results.json").read_text()), released)


def test_an_unfinished_sweep_keeps_its_points(monkeypatch):
    path = Path("sweep.progress.json")
    monkeypatch.setattr(measure, "_fingerprint", lambda *args: json.loads(path.read_text())["fingerprint"])
    losses = [point["loss"] for point in json.loads(Path("sweep.json").read_text())["points"]]
    assert list(measure.Journal(path, None, None).losses.values()) == losses
