"""The launch script's promises, on one rank."""

import runpy
import shlex
from functools import partial

import pytest
import yaml

from megatron_ext import Edit
from megatron_ext.geometry.edit import TRAINING_SITES
from tests.support.launchers import BIN, SCRIPT, run_all
from tests.support.layouts import TWO_MICRO_BATCHES
from tests.support.patches import leave_out
from tests.support.ranks import ROOT, Job, on_ranks
from tests.support.training import Trainer, read_curves, write_tokens

ALL_KINDS = "--dirgeo-site value-exclude-self residual-attn residual-mlp"
DROPOUT = "--attention-dropout 0.1 --hidden-dropout 0.1"


class OneRankTrainer(Trainer):
    def arguments(self, *flags):
        return super().arguments(TWO_MICRO_BATCHES, *flags)


@pytest.fixture
def train(tokens, tmp_path):
    return OneRankTrainer(tokens, tmp_path)


def stock_spec():
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training import configure

    configure.put_edit = lambda model, edit: None


@pytest.fixture(scope="module")
def wikitext(test_data, tmp_path_factory):
    """The flags that `dirgeo preprocess` prints."""
    prefix = tmp_path_factory.mktemp("wikitext") / "wikitext"

    def run():
        from megatron_ext.data.preprocess import preprocess

        sources = sorted((test_data / "wikitext-2").glob("*.txt"))
        return preprocess(sources, "openai-community/gpt2", prefix, workers=1).training_flags

    return on_ranks(run)[0]


def attention_classes(context):
    return {
        type(m).__name__ for name, m in context.model[0].named_modules() if name.endswith("core_attention")
    }


def test_scales_of_one_follow_the_stock_spec_and_removal_does_not(train):
    stock = train("--dirgeo-site none", before=stock_spec, inspect=attention_classes)
    assert stock.values == [{"DotProductAttention"}]
    assert stock.losses[-1] < stock.losses[0]
    none = train("--dirgeo-site none", inspect=attention_classes)
    assert none.values == [{"TorchAttention"}]
    none.assert_follows(stock)
    train(ALL_KINDS, "--dirgeo-parallel-scale 1").assert_follows(stock)
    assert abs(train("--dirgeo-site value-full").losses[0] - stock.losses[0]) > 1e-3


def test_megatrons_default_dropout_trains_as_in_the_stock_spec(train):
    stock = train("--dirgeo-site none", DROPOUT, before=stock_spec)
    train("--dirgeo-site value-full residual-attn --dirgeo-parallel-scale 1", DROPOUT).assert_follows(stock)
    assert abs(train("--dirgeo-site value-full --train-iters 1", DROPOUT).losses[0] - stock.losses[0]) > 1e-3


def test_a_resumed_run_has_its_edit_and_the_same_losses(train, tmp_path):
    flags = "--dirgeo-scope joint --dirgeo-layers -3: --dirgeo-parallel-scale -1e-1"
    saved = tmp_path / "a checkpoint"
    common = "--hidden-dropout 0.1 --save-interval 3 --load", saved, "--save", saved
    whole = train(ALL_KINDS, flags, "--hidden-dropout 0.1")
    first = train(ALL_KINDS, flags, *common, "--exit-interval 3")

    config = yaml.safe_load((saved / "iter_0000003" / "run_config.yaml").read_text())
    edit = Edit(["value-exclude-self", "residual-attn", "residual-mlp"], -0.1, 1, "joint", "-3:")
    assert Edit.from_dict(config["model"]["extra_checkpoint_metadata"]["dirgeo"]) == edit
    message = train.refusal("--dirgeo-site value-full", *common)
    assert all(text in message for text in (str(edit), "value-full (", "--dirgeo-change-edit"))

    second = train(*common)
    assert first.losses + second.losses == whole.losses
    assert second.log.count(f"dirgeo: edit: {edit}") == 1

    config["model"]["extra_checkpoint_metadata"] = None
    (saved / "iter_0000006" / "run_config.yaml").write_text(yaml.safe_dump(config))
    assert str(edit) in train.refusal("--dirgeo-site none", *common)
    (saved / "iter_0000006" / "run_config.yaml").unlink()
    assert str(edit) in train.refusal("--dirgeo-site none", *common)
    tuned = train("--dirgeo-site residual-mlp --finetune --train-iters 1 --load", saved)
    assert f"edit: {Edit('residual-mlp')}" in tuned.log
    assert tuned.losses[0] < whole.losses[0]
    assert "dirgeo: WARNING" not in second.log + tuned.log

    other = train("--rotary-base 500 --dirgeo-change rotary-base --finetune --train-iters 1 --load", saved)
    assert "--rotary-base 500 in place of --rotary-base 10000" in other.log


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "needs a site"),
        ("--dirgeo-site value-exclude-self --attention-dropout 0.1", "--attention-dropout 0"),
        ("--dirgeo-site value-full value-exclude-self", "only one value site"),
        ("--dirgeo-site value-full --dirgeo-layers 4", "from 0 to 3"),
        ("--dirgeo-site none --fp8-format hybrid", "needs Transformer Engine"),
        ("--dirgeo-site none --bf16 --fp32-residual-connection", "needs Transformer Engine"),
        ("--dirgeo-site none --context-parallel-size 2", "needs Transformer Engine's attention"),
        ("--dirgeo-site value-full --qk-clip", "needs Transformer Engine's attention"),
        ("--dirgeo-site none --log-max-attention-logit", "needs Transformer Engine's attention"),
        ("--dirgeo-site none --data-path missing", "missing.idx does not exist"),
        ("--dirgeo-site none --async-save --save saved", "nvidia-resiliency-ext"),
        ("--dirgeo-site none --full-validation", "Add --multiple-validation-sets"),
        ("--dirgeo-site none --load missing", "holds no checkpoint"),
        ("--dirgeo-site none --tensor-model-parallel-size 3", "Megatron refuses these flags: world size"),
    ],
)
def test_mistakes_stop_the_run_before_it_starts(train, flags, expected):
    assert expected in train.refusal(flags)


def test_an_installed_transformer_engine_that_is_not_chosen_lends_no_feature(train):
    def installed():
        from megatron_ext.compat import prepare_megatron

        prepare_megatron()
        from megatron_ext.training import backend

        backend.HAVE_TE = True

    for choice in ("--transformer-impl local", "--attention-backend local"):
        assert "do not set --transformer-impl or --attention-backend to local" in train.refusal(
            "--dirgeo-site value-full --qk-clip", choice, before=installed
        )


def test_transformer_engines_attention_backends_mean_nothing_without_it(train):
    flags = "--dirgeo-site value-exclude-self --train-iters 1"
    assert (
        len({train(flags, "--attention-backend", name).losses[0] for name in ("auto", "flash", "unfused")})
        == 1
    )


def test_latent_attention_takes_every_site(train):
    latent = """--multi-latent-attention --num-query-groups 4 --q-lora-rank 16 --kv-lora-rank 16
    --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 6 --rope-type rope --train-iters 3 --num-layers 2"""
    none = train(latent, "--dirgeo-site none")
    train(latent, ALL_KINDS, "--dirgeo-parallel-scale 1").assert_follows(none)
    for site in TRAINING_SITES[1:]:
        edited = train(latent, "--train-iters 1 --dirgeo-site", site)
        assert abs(edited.losses[0] - none.losses[0]) > 1e-4

    unpatched = partial(leave_out, "allow_latent_attention_without_te")
    outcome = train.start(latent, "--dirgeo-site none", before=unpatched)[0].wait()
    assert outcome.failed and "TypeError: isinstance" in outcome.log


def test_the_example_of_ones_own_script_runs():
    outcome = Job(lambda: runpy.run_path(ROOT / "examples" / "own_script.py")["main"]()).wait().checked()
    assert "loss 4." in outcome.log


@pytest.mark.slow
@pytest.mark.parametrize("site", TRAINING_SITES)
def test_wikitext_trains_under_deepspeed(site, wikitext, train, tmp_path):
    arguments, board = train.arguments(
        f"--dirgeo-site {site} --train-iters 10 --eval-iters 1", shlex.join(wikitext)
    )
    index = arguments.index("--vocab-size")
    del arguments[index : index + 2]
    run_all([[BIN / "deepspeed", "--num_gpus", 1, SCRIPT, *arguments]], tmp_path)
    curves = read_curves(board)
    print(site, curves["lm loss"][1], curves["lm loss"][10], curves["lm loss validation"][10])
    assert curves["lm loss validation"][10] < curves["lm loss"][1] - 0.2


def test_a_blend_draws_from_both_of_its_datasets(train, tokens, tmp_path):
    other = write_tokens(tmp_path / "other", seed=1)
    flags = "--dirgeo-site value-full --train-iters 2 --eval-iters 1"
    blend = train(flags, "--data-path 0.5", tokens, "0.5", other)
    assert "lm loss validation" in blend.curves
    assert "Put a weight" in train.refusal(flags, "--train-iters 500 --data-path", tokens, other)
    assert blend.losses not in (train(flags).losses, train(flags, "--data-path", other).losses)
