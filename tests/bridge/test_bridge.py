"""Bridge's own recipes and its own `pretrain`, on the stand-in for Transformer Engine: `make test-bridge`."""

import json
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from megatron_ext import Edit
from megatron_ext.convert import export_checkpoint
from megatron_ext.hf import load_model
from tests.bridge.recipes import import_bridge, in_a_child, pretrain, tiny_bridge, tiny_recipe, write_tokens
from tests.support.on_te.releases import CI_RELEASE
from tests.support.ranks import Job

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("megatron.bridge"), reason="needs Bridge")]

EDIT = Edit(["value-full", "residual-mlp"], 0.25)
MODELS = [("llama", "config"), ("llama", "provider"), ("qwen3_moe", "config"), ("qwen3", "provider")]
export = partial(export_checkpoint, verify=False)  # Bridge's own loss is the reference here


def train(model, tokens, folder, edit=EDIT, steps=4, change=lambda recipe: None):
    from megatron_ext.mcore import edit_recipe

    recipe = tiny_recipe(*model, tokens, folder, steps)
    change(recipe := edit_recipe(recipe, edit) if edit else recipe)
    return pretrain(recipe)


def export_by_bridge(folder, before=lambda: None):
    before()
    tiny_bridge("llama").export_ckpt(str(folder), str(folder.parent / "by Bridge"))


def export_a_live_model(folder):
    from megatron.bridge.training import model_load_save

    from megatron_ext.mcore import edit_recipe

    config, _ = model_load_save.load_model_config(checkpoint := str(folder / "iter_0000004"))
    with model_load_save.temporary_distributed_context("gloo"):
        model = model_load_save.build_and_load_model(checkpoint, edit_recipe(config, EDIT), use_cpu_init=True)
        tiny_bridge("llama").save_hf_pretrained(model, folder.parent / "by Bridge")


def export_at_each_save(recipe):
    recipe.checkpoint.also_save_hf_checkpoint, recipe.checkpoint.hf_source_path = True, "unread"


def with_own_spec(recipe):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec as spec

    from megatron_ext.mcore import add_edit

    recipe.model.transformer_layer_spec = lambda provider: add_edit(spec(), EDIT)


def everything(root):
    """Importing Bridge takes a minute, so one process does it, and forks each run."""
    import_bridge()
    from megatron_ext.mcore import edit_recipe
    from tests.support.patches import leave_out

    def run(name, *args, **kwargs):
        found[name] = in_a_child(*args, **kwargs)

    def without(patch, *args):
        leave_out(patch)
        return train(*args)

    tokens = write_tokens(root / "tokens")
    found, llama, saved = {}, MODELS[0], root / "llama-config"
    for model in MODELS:
        run(model, train, model, tokens, root / "-".join(model))
    for model in MODELS[:2]:
        run((model, "stock"), train, model, tokens, root / f"stock-{model[1]}", None, 2)
        run((model, "first"), train, model, tokens, root / f"resumed-{model[1]}", steps=2)
        run((model, "second"), train, model, tokens, root / f"resumed-{model[1]}")
    run("hybrid", train, ("hybrid", "config"), tokens, root / "hybrid")
    run("resume without", train, llama, tokens, saved, None)
    run("resume with another", train, llama, tokens, saved, Edit("value-full"))
    run("resume a stock run", train, llama, tokens, root / "stock-config")
    run("export", export_by_bridge, saved)
    edited_already = lambda: train(llama, tokens, root / "other", steps=2)  # noqa: E731
    run("export after training", export_by_bridge, saved, edited_already)
    run("export a live model", export_a_live_model, saved)
    run("export at each save", train, llama, tokens, root / "also", change=export_at_each_save)
    run("own spec", train, MODELS[1], tokens, root / "own spec", None, 2, with_own_spec)
    run("no recipe", edit_recipe, "llama", EDIT)
    run("unhooked", without, "hook_into_bridge_checkpoints", llama, tokens, root / "unhooked", EDIT, 2)
    run("unedited", without, "change_each_decoder_spec", llama, tokens, root / "unedited", EDIT, 2)
    return found


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("bridge")


@pytest.fixture(scope="module")
def runs(root):
    job = Job(lambda: everything(root), te=CI_RELEASE)
    job.processes[0].join(1800)
    return job.wait().checked().values[0]


def losses(steps):
    assert not isinstance(steps, str), steps
    return [step["loss"] for step in steps]


def error_of_export(folder, steps, out):
    """The checkpoint of step 2 has the weights with which Bridge computed the loss of step 3."""
    exported = export(folder, out, iteration=2)
    logits = load_model(out)(steps[2]["tokens"]).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), steps[2]["labels"].flatten())
    return exported.edit, abs(loss.item() - losses(steps)[2])


@pytest.mark.parametrize("model", MODELS, ids="-".join)
def test_the_export_has_the_edit_and_bridges_own_loss(runs, root, tmp_path, model):
    assert len(losses(runs[model])) == 4
    edit, error = error_of_export(root / "-".join(model), runs[model], tmp_path / "exported")
    print(f"\nRESULT {model}: {error:.0e}")
    assert edit == EDIT and error < 1e-4


def test_so_has_that_of_a_hybrid(runs, root, tmp_path):
    assert len(losses(runs["hybrid"])) == 4
    edit, error = error_of_export(root / "hybrid", runs["hybrid"], tmp_path / "exported")
    assert edit == EDIT and error < 1e-4


@pytest.mark.parametrize("model", MODELS[:2], ids="-".join)
def test_a_recipe_trains_with_the_edit_and_resumes_exactly(runs, model):
    assert abs(losses(runs[model])[0] - losses(runs[model, "stock"])[0]) > 1e-3
    assert losses(runs[model, "first"]) + losses(runs[model, "second"]) == losses(runs[model])


def test_the_command_exports_and_verifies_in_bridges_environment(runs, root, tmp_path):
    command = [
        sys.executable,
        "-m",
        "megatron_ext.cli",
        "export",
        root / "llama-config",
        tmp_path / "out",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["agreement"]["difference"] < 1e-4


def test_a_baseline_exports_as_a_stock_model(runs, root, tmp_path):
    assert export(root / "stock-config", tmp_path / "exported").edit.is_none


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resume without", "this_checkpoint_needs_its_dirgeo_edit|would run it without"),
        ("resume with another", "DIRGEO_CHANGE_EDIT"),
        ("resume a stock run", "DIRGEO_CHANGE_EDIT"),
        ("export", "this_checkpoint_needs_its_dirgeo_edit|would run it without"),
        ("export after training", "Bridge built the model without"),
        ("export a live model", "Bridge would export this model without"),
        ("export at each save", "also_save_hf_checkpoint would write"),
        ("no recipe", "Pass a recipe of Megatron-Bridge"),
    ],
)
def test_what_would_lose_or_change_the_edit_stops(runs, root, name, message):
    assert any(piece in runs[name] for piece in message.split("|")), runs[name]
    assert not (root / "by Bridge").exists() and not list((root / "also").glob("iter_*"))


def test_a_spec_from_add_edit_is_recorded_too(runs, root):
    from megatron_ext.convert.megatron.checkpoint import Checkpoint

    assert losses(runs["own spec"]) == losses(runs[MODELS[1]])[:2]
    assert Checkpoint.read(root / "own spec/iter_0000002").edit == EDIT


def test_bridge_alone_loses_the_edit(runs, root, tmp_path):
    assert export(root / "unhooked", tmp_path / "exported").edit.is_none
    assert "builds its own layers" in runs["unedited"]
