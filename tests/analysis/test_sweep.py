import json
import math
from itertools import product

import pytest
import torch

from megatron_ext import Edit
from megatron_ext.analysis.passes import TextPasses
from megatron_ext.analysis.sweep.grid import Grid
from megatron_ext.analysis.sweep.heads import map_heads
from megatron_ext.analysis.sweep.measure import Journal
from megatron_ext.analysis.text import Corpus, Reader
from megatron_ext.hf import apply_edit, attach_edit, load_model, load_tokenizer
from megatron_ext.hf.layers import layers_of
from tests.analysis.workshop import DOCUMENTS, passes, prose
from tests.hf.any_decoder import tiny_decoder
from tests.support.hf_models import densely_edited

SMALL = "sweep model --parallel-scales -1 0 --perp-scales 0.5"
ONE_SITE = f"{SMALL} --site value-full"
SMOL = "HuggingFaceTB/SmolLM2-135M"


def dense_loss(model, edit):
    return loss_of(densely_edited(model, edit))


@torch.no_grad()
def loss_of(edited):
    text = passes(edited).text
    logits = torch.cat([edited(inputs[None]).logits[0] for inputs, _ in text.windows])
    return torch.nn.functional.cross_entropy(
        logits, torch.cat([targets for _, targets in text.windows])
    ).item()


def test_every_point_matches_a_dense_reference(workshop):
    result = workshop.result(SMALL)
    assert len(result["points"]) == 1 + 4 * 3 + 1
    for point in result["points"]:
        scales = [1 if point[name] is None else point[name] for name in ("parallel_scale", "perp_scale")]
        expected = dense_loss(workshop.model, Edit(point["site"], *scales, scope="joint", layers="1:"))
        assert point["loss"] == pytest.approx(expected, abs=1e-5)
        assert point["perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    out = workshop.folder / "out"
    assert json.loads((out / "results.json").read_text()) == result
    assert (result["format"], result["version"], result["setup"]["tokens"]) == ("dirgeo-sweep", 1, 82)
    assert (out / "sweep-perplexity.pdf").read_bytes().startswith(b"%PDF")
    assert f"{result['points'][1]['perplexity']:.2f}" in (out / "report.html").read_text()
    assert sorted(path.name for path in workshop.folder.iterdir()) == ["model", "out", "text.jsonl"]


def test_scope_layers_and_heads_reach_the_edit(workshop, undrawn):
    point = workshop.result(f"{ONE_SITE} --scope head --layers -2:-1 --heads 1,4")["points"][1]
    expected = dense_loss(workshop.model, Edit("value-full", -1, scope="head", layers="1", heads="1,4"))
    assert point["loss"] == pytest.approx(expected, abs=1e-5)


def test_the_map_by_head_matches_single_dense_edits(workshop):
    result, model = workshop.result("sweep model --by-head"), workshop.model
    assert [(x["layer"], x["head"]) for x in result["heads"]] == [*product(range(3), range(6))]
    unedited = dense_loss(model, Edit("none"))
    for x in result["heads"]:
        expected = dense_loss(model, Edit("value-full", layers=x["layer"], heads=x["head"])) - unedited
        assert x["loss_change"] == pytest.approx(expected, abs=1e-5) and abs(expected) > 1e-5
    ranked = sorted(result["heads"], key=lambda x: -x["loss_change"])
    assert [x["left_out"] for x in result["together"]] == [0, 1, 2, 4, 7, 9, 14, 18]
    for point in result["together"]:
        edited = densely_edited(model, Edit("none"))
        for index, layer in enumerate(edited.model.layers):
            heads = [x["head"] for x in ranked[point["left_out"] :] if x["layer"] == index]
            layer.self_attn.reference_edit = Edit("value-full", heads=heads) if heads else None
        assert point["loss"] == pytest.approx(loss_of(edited), abs=1e-5)
    assert (workshop.folder / "out/sweep-heads.png").read_bytes().startswith(b"\x89PNG")


def test_the_worst_heads_can_be_left_out_on_other_text(workshop, undrawn):
    (workshop.folder / "other.txt").write_text(prose(40, seed=9))
    flags = "--site value-exclude-self --parallel-scales 0.5 --layers 1: --heads 2,4"
    together = workshop.result(f"sweep model --by-head --held-out other.txt {flags}")["together"]
    workshop.flags[1] = "other.txt"
    unedited, edited = workshop.result(f"sweep model --perp-scales 1 --scope head --overwrite {flags}")[
        "points"
    ]
    assert [together[0]["loss"], together[-1]["loss"]] == pytest.approx(
        [edited["loss"], unedited["loss"]], abs=1e-6
    )


def test_bad_records_in_the_other_text_are_refused_or_reported(workshop, undrawn):
    (workshop.folder / "other.jsonl").write_text(json.dumps({"text": prose(40, seed=9)}) + "\n{cut short\n")
    command = "sweep model --by-head --layers 1 --heads 2 --held-out other.jsonl"
    assert "--skip-bad" in workshop.refusal(command)
    assert "Bad records skipped: 1. The first: other.jsonl" in workshop.run(command, "--skip-bad").err


@pytest.mark.parametrize(("family", "passes_run"), [("llama", 4), ("gemma4_text", 8)])
def test_lower_layers_are_skipped_unless_they_share_their_keys(tmp_path, family, passes_run):
    (model := tiny_decoder(family)).resize_token_embeddings(257, mean_resizing=False)
    text, calls = passes(model, batch_size=8), []
    layers_of(model)[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    edit = Edit("value-full", layers="3")
    found = map_heads(model, text, edit, Journal(tmp_path / "progress.json", model, text.text))
    assert len(calls) == passes_run
    with apply_edit(model, Edit("value-full", layers="3", heads="1")):
        assert found.alone[3, 1].loss == pytest.approx(text.perplexity(model).loss, abs=1e-6)


def test_the_default_grid_varies_one_scale_at_a_time():
    edits = Grid().edits()
    assert len(edits) == len(set(edits)) == 1 + 4 * (10 + 8) + 1
    assert all(1 in (edit.parallel_scale, edit.perp_scale) for edit in edits)


@pytest.fixture
def interrupted(workshop, undrawn, monkeypatch):
    """A sweep that stopped in its third point. The list holds the stages that have begun."""
    stages, perplexity = [], TextPasses.perplexity

    def counted(self, model, stage):
        stages.append(stage)
        if len(stages) == 3:
            raise KeyboardInterrupt
        return perplexity(self, model, stage)

    monkeypatch.setattr(TextPasses, "perplexity", counted)
    workshop.run(ONE_SITE, status=130)
    assert not (workshop.folder / "out").exists()
    return stages


def test_an_interrupted_sweep_goes_on_where_it_stopped(workshop, interrupted):
    resumed = workshop.result(ONE_SITE)
    assert [stage[:3] for stage in interrupted[3:]] == ["3/4", "4/4"]
    assert resumed["points"] == workshop.result(ONE_SITE, "--overwrite")["points"]
    assert len(interrupted) == 9


def test_points_of_another_setup_are_never_mixed_in(workshop, interrupted, monkeypatch):
    journal = (workshop.folder / "out.progress.json").read_bytes()
    for change in ["--max-tokens", "50"], ["--context", "12"], ["--dtype", "bfloat16"]:
        assert "a different model, text" in workshop.refusal(ONE_SITE, *change)
    monkeypatch.setattr(
        "megatron_ext.analysis.sweep.measure._fingerprint", lambda *_: json.loads(journal)["fingerprint"]
    )
    workshop.model.lm_head.weight.data[1, 1] += 1e-3  # which the fingerprint's samples miss
    workshop.model.save_pretrained(workshop.folder / "model")
    assert "a different model, text" in workshop.refusal(ONE_SITE)
    assert (workshop.folder / "out.progress.json").read_bytes() == journal
    workshop.run(ONE_SITE, "--overwrite")
    assert len(interrupted) == 3 + 4


def test_a_point_that_overflows_is_reported_as_such(workshop, undrawn):
    printed = workshop.run(
        "sweep model --site residual-mlp --parallel-scales 1e30 --perp-scales 1 --dtype float16"
    )
    assert printed.out.count("n/a") == 4
    assert json.loads((workshop.folder / "out/results.json").read_text())["points"][1]["loss"] is None


def test_a_text_file_reads_the_same_however_it_was_saved(workshop, undrawn):
    text = "\n".join([*DOCUMENTS, "café\n"])
    (workshop.folder / "clean.txt").write_text(text, encoding="utf-8")
    (workshop.folder / "windows.txt").write_text(text, encoding="utf-16", newline="\r\n")
    clean, windows = (
        workshop.result(ONE_SITE, "--overwrite", "--input", name) for name in ("clean.txt", "windows.txt")
    )
    assert clean["points"] == windows["points"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layers 7", "selects none of the model's 3 layers"),
        ("--heads 0", "Use --heads only with value sites"),
        ("--site value-full --parallel-scales 1 --perp-scales 1", "nothing to sweep"),
        ("--by-head --site residual-mlp", "needs exactly one value site"),
        ("--by-head --parallel-scales 0 2", "one number each"),
        ("--by-head --scope joint", "Drop --scope joint"),
        ("--held-out text.jsonl", "Add --by-head"),
        ("--by-head --held-out missing.txt", "missing.txt does not exist"),
        ("--parallel-scales nan", "finite number"),
        ("--input missing.txt", "missing.txt does not exist"),
        ("--dataset-config en", "needs --dataset"),
        ("--output . --overwrite", "the current folder"),
        ("--output model", "already exists"),
        ("--output model --overwrite", "does not look like a report"),
        ("--output text.jsonl/out", "not a writable folder"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_loaded(workshop, monkeypatch, flags, message):
    monkeypatch.setattr("megatron_ext.cli.shared.analysis_setup.load_model", None)
    assert message in workshop.refusal("sweep model", *flags.split())
    assert (workshop.folder / "model/config.json").exists()


def test_an_edited_model_is_refused(workshop):
    attach_edit(workshop.folder / "model", Edit("value-full"))
    assert "edits do not stack" in workshop.refusal("sweep model")


@pytest.mark.slow
def test_the_map_of_smollm2_agrees_with_single_edits(test_data, tmp_path):
    model, edit = load_model(SMOL, "float32"), Edit("value-full", layers="29", heads="0:3")
    corpus = Corpus("WikiText-2", [(test_data / "wikitext-2/test.txt").read_text()])
    text = TextPasses(Reader(load_tokenizer(SMOL), model.config, 256).text(corpus, 512), 4)
    found = map_heads(model, text, edit, Journal(tmp_path / "progress.json", model, text.text))
    with apply_edit(model, Edit("value-full", layers="29", heads="1")):
        assert found.alone[29, 1].loss == pytest.approx(text.perplexity(model).loss, abs=1e-4)
    assert found.change((29, 1)) > 0.01
