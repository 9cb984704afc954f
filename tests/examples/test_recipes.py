import runpy
import shutil
import sys
from itertools import pairwise

import pytest
from safetensors.torch import load_file

from megatron_ext.analysis.evaluation.results import Evaluation
from megatron_ext.run_record import TRAINING_LOSS
from tests.examples.scripts import AWKWARD, JOBS, RECIPES, SHORT, SHRUNK, printed_command, run
from tests.support.ranks import ROOT, Job, on_ranks
from tests.support.training import read_curves

# The paper's table: layers, heads, width, steps, peak learning rate.
PAPER = {
    "296m": (14, 16, 1024, 4000, None),
    "436m": (16, 18, 1152, 4000, None),
    "528m": (18, 20, 1280, 4000, None),
    "1.4b": (24, 16, 2048, 200_000, 4e-4),
    "2.7b": (32, 20, 2560, 200_000, 3e-4),
}
SOME = {"DATA_PATH": "corpus", "OUTPUT_DIR": "run"}


def run_script(command):
    """Run `python SCRIPT ...` on a rank that has Megatron imported already."""
    sys.argv = command[1:]
    runpy.run_path(command[1], run_name="__main__")


def train(recipe, *flags, ranks=1, **variables):
    command = printed_command(RECIPES / f"{recipe}.sh", *flags, LAUNCHER="python", **variables)

    def run_and_flush():
        from megatron.training import get_tensorboard_writer

        try:
            run_script(command)
        finally:
            if writer := get_tensorboard_writer():
                writer.close()

    return Job(run_and_flush, ranks).wait().checked().log


def export_and_evaluate(folder, questions):
    def commands():
        from megatron_ext.cli.main import main

        model, scores = str(folder / "hf"), str(folder / "zero-shot.json")
        assert main(["export", str(folder / "checkpoints"), model]) == 0
        assert main(["eval", model, "--output", scores, "--tasks", str(questions)]) == 0

    on_ranks(commands)
    return Evaluation.load(folder / "zero-shot.json").rows[0]


@pytest.mark.parametrize("name", PAPER)
def test_is_the_papers_model_and_prints_its_parameter_count(name, tmp_path):
    layers, heads, width, steps, rate = PAPER[name]
    command = printed_command(RECIPES / f"{name}.sh", COUNT_PARAMETERS=1, OUTPUT_DIR=tmp_path / "run")

    def count():
        import torch
        from megatron.training import get_args

        devices = set()
        torch.nn.modules.module.register_module_parameter_registration_hook(
            lambda module, name, weight: devices.add(weight.device.type)
        )
        run_script(command)
        return devices, {key: value for key, value in vars(get_args()).items() if type(value) in (int, float)}

    outcome = Job(count).wait().checked()
    devices, args = outcome.values[0]
    inner = 8 * width // 3 // 64 * 64
    body = layers * (4 * width**2 + 3 * width * inner + 2 * width) + width
    line = f"{body + 2 * 50304 * width:,} parameters, {body:,} without"
    assert line in outcome.log
    assert f"{body + 2 * 50304 * width:,} | {body:,}" in (ROOT / "docs/how-to/recipes.md").read_text()
    assert devices == {"meta"} and not (tmp_path / "run").exists()
    expected = {"num_attention_heads": heads, "train_iters": steps, "seed": 1337, "seq_length": 2048}
    expected |= {"global_batch_size": 256, "adam_beta1": 0.9, "adam_beta2": 0.95, "weight_decay": 0.1}
    expected |= {"clip_grad": 1, "attention_dropout": 0, "hidden_dropout": 0, "min_lr": args["lr"] / 10}
    expected |= {"lr": rate, "lr_warmup_iters": 2000} if rate else {}
    assert {key: args[key] for key in expected} == pytest.approx(expected)


def test_the_8b_recipe_has_the_layers_of_llama_3(tmp_path):
    command = printed_command(RECIPES / "8b.sh", COUNT_PARAMETERS=1, OUTPUT_DIR=tmp_path / "run")
    body = 8_030_261_248 - 2 * 128_256 * 4096  # the published count, without that model's embeddings
    counts = f"{body + 2 * 50304 * 4096:,}", f"{body:,}"
    assert " parameters, ".join(counts) in Job(lambda: run_script(command)).wait().checked().log
    assert " | ".join(counts) in (ROOT / "docs/how-to/recipes.md").read_text()


def test_resumes_by_itself_and_the_jobs_can_tell_when_it_has_finished(real_run):
    def is_finished():
        script = 'source "$0" && last_step_is_saved'
        return run("bash", "-c", script, JOBS / "common.sh", **real_run).returncode == 0

    train("296m", *SHRUNK, "--exit-interval", "3", **real_run)
    assert not is_finished()
    assert train("296m", *SHRUNK, **real_run).count("lm loss:") == 1
    assert is_finished()
    curves = read_curves(real_run["OUTPUT_DIR"] / "tensorboard")
    assert list(curves[TRAINING_LOSS]) == [1, 2, 3, 4] and "iteration-time" in curves


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPER)
def test_shrunk_it_trains_exports_and_evaluates(name, real_run, questions):
    train(name, *SHRUNK, **real_run)
    assert export_and_evaluate(real_run["OUTPUT_DIR"], questions).edit.sites == ("value-full",)


@pytest.mark.slow
def test_continues_an_imported_model_after_it_has_moved(real_run, questions, tmp_path):
    def make():
        from megatron_ext.cli.main import main
        from tests.support.hf_models import save_tiny_model

        save_tiny_model(tmp_path / "model", vocab_size=257, max_position_embeddings=16)
        assert main(["import", str(tmp_path / "model"), str(tmp_path / AWKWARD)]) == 0

    on_ranks(make)
    imported = (tmp_path / AWKWARD).rename(tmp_path / "moved here")
    variables = real_run | {"PRETRAINED": imported, "TOKENIZER": "", "SITE": ""}
    flags = *SHORT[2:], "--dirgeo-ramp-steps", "2"  # the context follows the model's
    train("continue", *flags, "--exit-interval", "1", **variables)
    train("continue", *flags, **variables)
    edit = export_and_evaluate(real_run["OUTPUT_DIR"], questions).edit
    assert (edit.sites, edit.scope, edit.layers) == (("value-exclude-self",), "joint", "1:")
    counted = printed_command(RECIPES / "continue.sh", COUNT_PARAMETERS=1, PRETRAINED=imported)
    assert " parameters, " in Job(lambda: run_script(counted)).wait().checked().log

    before, after = (
        load_file(f / "model.safetensors") for f in (tmp_path / "model", tmp_path / "the run/hf")
    )
    name = "model.layers.0.mlp.down_proj.weight"
    assert 0 < (after[name].float() - before[name]).norm() / before[name].norm() < 0.02


@pytest.mark.slow
def test_trains_past_one_epoch_of_a_folder_of_shards_with_the_zero_engine(real_run, tmp_path):
    (shards := tmp_path / "the shards").mkdir()
    for name in ("a.bin", "a.idx", "b.bin", "b.idx"):
        shutil.copy(f"{real_run['DATA_PATH']}{name[1:]}", shards / name)
    (config := tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 2}}')
    flags = [
        *SHRUNK,
        "--seq-length",
        "512",
        "--train-iters",
        "6",
        "--deepspeed",
        "--deepspeed_config",
        config,
    ]
    assert 2 * (shards / "a.bin").stat().st_size // 2 < 6 * 4 * 512
    assert "iteration        6/       6" in train("2.7b", *flags, ranks=2, **real_run | {"DATA_PATH": shards})


def test_runs_what_it_prints_from_any_folder_and_with_any_characters(tmp_path):
    checkout = tmp_path / f"checkout {AWKWARD}"
    shutil.copytree(RECIPES, checkout / "examples/recipes")
    variables = {"DATA_PATH": f"data {AWKWARD}", "OUTPUT_DIR": AWKWARD, "SITE": "value-full residual-mlp"}
    variables |= {"LAUNCHER": r"printf '%s\0'", "SEED": 7, "cwd": checkout / "examples"}
    received = run("recipes/1.4b.sh", "--flag", AWKWARD, "", **variables).stdout.split("\0")[:-1]
    assert printed_command("recipes/1.4b.sh", "--flag", AWKWARD, "", **variables)[2:] == received
    script = str(checkout / "pretrain_gpt_dirgeo.py")
    assert received[:6] == [script, "--dirgeo-site", "value-full", "residual-mlp", "--seed", "7"]
    assert received[-3:] == ["--flag", AWKWARD, ""]
    following = dict(pairwise(received))
    assert following["--data-path"] == f"data {AWKWARD}"
    assert following["--save"] == following["--load"] == f"{AWKWARD}/checkpoints"


def test_a_folder_is_its_shards_by_size_with_their_tokenizer(tmp_path):
    for name, size in (("a", 30), ("B", 10)):
        (tmp_path / f"{name}.bin").write_bytes(bytes(size))
        (tmp_path / f"{name}.idx").touch()
    (tmp_path / "tokenizer.txt").write_text("some/tokenizer\n")
    variables = SOME | {"DATA_PATH": tmp_path, "LC_ALL": "en_US.UTF-8"}
    words = printed_command(RECIPES / "296m.sh", **variables)
    assert words[0] == "deepspeed" and words[words.index("--tokenizer-model") + 1] == "some/tokenizer"
    assert words[words.index("--data-path") + 1 :][:4] == ["10", f"{tmp_path}/B", "30", f"{tmp_path}/a"]

    (tmp_path / "release/tokenizer").mkdir(parents=True)
    (tmp_path / "flags.txt").write_text("--num-layers 2\n")
    refused = run(RECIPES / "continue.sh", DRY_RUN=1, PRETRAINED=tmp_path, **variables)
    assert refused.returncode and "was tokenized with some/tokenizer" in refused.stderr


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("296m", {"DATA_PATH": ""}, "Set DATA_PATH"),
        ("296m", {"OUTPUT_DIR": ""}, "Set OUTPUT_DIR"),
        ("296m", {"DATA_PATH": "."}, "lacks *.bin"),
        ("continue", {}, "Set PRETRAINED"),
    ],
)
def test_a_mistake_gets_one_line(name, changes, message, tmp_path):
    result = run(RECIPES / f"{name}.sh", cwd=tmp_path, DRY_RUN=1, **SOME | changes)
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1


def test_continue_chooses_its_edit_only_for_a_new_run_that_names_none(tmp_path):
    def edit(*flags, **variables):
        variables = SOME | {"PRETRAINED": tmp_path, "OUTPUT_DIR": tmp_path} | variables
        words = printed_command(RECIPES / "continue.sh", *flags, **variables)
        return " ".join(words[2 : words.index("--seed")])

    (tmp_path / "flags.txt").write_text("--num-layers 2\n")
    assert edit() == "--dirgeo-site value-exclude-self --dirgeo-scope joint --dirgeo-layers 1:"
    assert edit("--dirgeo-layers=2:") == edit("--dirgeo-site", "none") == "--dirgeo-site value-full"
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/latest_checkpointed_iteration.txt").write_text("500")
    assert (edit(), edit(SITE="none")) == ("", "--dirgeo-site none")
