"""An edit cannot be lost by loading its checkpoint elsewhere, and a checkpoint cannot run code."""

import io
import os
import pickle
import sys
from functools import partial

import pytest
import torch

from megatron_ext import Edit
from megatron_ext.checkpoints.guard import Guard
from megatron_ext.checkpoints.metadata import saved_arguments
from tests.support.layouts import EngineTrainer, zero
from tests.support.on_te.releases import CI_RELEASE, OLDEST
from tests.support.pickles import MakesFolder
from tests.support.ranks import on_ranks

STOPPED = "this checkpoint was trained with value-full"
TORCH = "--ckpt-format torch"


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


def saved(train, name, *flags, **options):
    folder = train.folder / name
    train("--exit-interval 2 --save-interval 2 --save", folder, *flags, **options)
    return folder


def stock_script(edit=None):
    """Megatron's own parser, model and loop, as in its pretrain_gpt.py. With `edit`, a user's own script."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()  # for a machine with no GPU
    from megatron.core.enums import ModelType
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.training import argument_utils, pretrain
    from megatron.training.arguments import parse_and_validate_args
    from megatron.training.datasets.providers import build_gpt_datasets
    from megatron.training.global_vars import set_run_config
    from megatron.training.losses import build_loss_func

    sys.argv += ["--transformer-impl", "local", "--distributed-backend", "gloo", "--no-rope-fusion"]
    sys.argv += ["--no-gradient-accumulation-fusion", "--no-masked-softmax-fusion", "--no-persist-layer-norm"]
    args = parse_and_validate_args()
    model = argument_utils.gpt_config_from_args(args)
    if edit:
        from megatron_ext.mcore import add_edit

        model.transformer_layer_spec = add_edit(get_gpt_layer_local_spec(), edit)
    data = argument_utils.gpt_data_config_from_args(args)
    set_run_config(config := argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data))

    def forward(batches, model):
        batch = next(batches)
        losses = model(
            batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"]
        )
        return losses, partial(build_loss_func(config), batch["loss_mask"], model=model)

    def datasets(counts, vp_stage=None):
        return build_gpt_datasets(counts)

    datasets.is_distributed = True
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward)
    sys.exit()


def in_stock(train, *flags, script=stock_script):
    return train.start(*flags, before=script)[0].wait()


def test_plain_megatron_stops_at_an_edit_and_resumes_a_baseline(train):
    edited = saved(train, "edited", "--dirgeo-site value-full")
    for flags in ("--load", "--finetune --load", "--use-checkpoint-args --load", "--pretrained-checkpoint"):
        outcome = in_stock(train, flags, edited)
        assert outcome.failed and STOPPED in outcome.log and "lm loss" not in outcome.log, flags
    baseline = saved(train, "baseline", "--dirgeo-site none")
    opted_out = saved(train, "opted out", "--dirgeo-allow-stock-load --load", edited, "--exit-interval 4")
    ramped = "--dirgeo-change-edit --dirgeo-site none --dirgeo-ramp-steps 1 --exit-interval 4 --load"
    for folder in baseline, opted_out, saved(train, "ramped out", ramped, edited):
        assert "iteration        6/" in in_stock(train, "--load", folder).checked().log

    def on_purpose():
        os.environ["DIRGEO_ALLOW_STOCK_LOAD"] = "1"
        stock_script()

    assert "iteration        3/" in in_stock(train, "--load", edited, script=on_purpose).checked().log


def test_an_own_script_guards_its_checkpoints_and_resumes_them(train, tmp_path):
    own = partial(stock_script, Edit("value-full"))
    in_stock(train, "--exit-interval 2 --save-interval 2 --save", tmp_path / "own", script=own).checked()
    resumed = in_stock(train, "--use-checkpoint-args --load", tmp_path / "own", script=own).checked()
    assert "iteration        3/" in resumed.log and "iteration        2/" not in resumed.log
    for script in stock_script, partial(stock_script, Edit("none")):
        assert STOPPED in in_stock(train, "--load", tmp_path / "own", script=script).log


def other_model(edit):
    """Build a model beside the one that trains, as a script with a teacher or a baseline does."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock
    from megatron.training import get_args

    from megatron_ext.mcore import add_edit

    config = TransformerConfig(num_layers=2, hidden_size=8, num_attention_heads=2, transformer_impl="local")
    TransformerBlock(config, add_edit(get_gpt_layer_local_spec(), edit))
    assert get_args().dirgeo_edit == edit.to_dict()


@pytest.mark.parametrize("trained", [None, Edit("none"), Edit("value-full")], ids=str)
def test_an_own_script_with_several_models_saves_the_edit_of_the_one_it_saves(train, tmp_path, trained):
    def script():
        from megatron.training import training

        from megatron_ext.compat.patching import wrap

        @wrap(training, "setup_model_and_optimizer")
        def among_others(setup, *args, **kwargs):
            other_model(Edit("residual-mlp"))
            result = setup(*args, **kwargs)
            other_model(Edit("residual-attn"))
            if trained and not trained.is_none:
                other_model(Edit("none"))
            return result

        stock_script(trained)

    in_stock(train, "--train-iters 1 --save-interval 1 --save", tmp_path, script=script).checked()
    arguments = saved_arguments(tmp_path / "iter_0000001")
    assert Edit.from_dict(arguments.dirgeo_edit) == (trained or Edit("none"))
    assert hasattr(arguments, "dirgeo_guard") == (trained == Edit("value-full"))


def test_add_edit_alone_mends_latent_attention_once_or_warns():
    def depths():

        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.transformer.multi_latent_attention import MLASelfAttention

        from megatron_ext import compat
        from megatron_ext.mcore import add_edit

        def patches(function):
            return 1 + patches(function.__wrapped__) if hasattr(function, "__wrapped__") else 0

        def count():
            return [patches(MLASelfAttention._qkv_down_projection), patches(MLASelfAttention.__init__)]

        before = count()
        add_edit(get_gpt_layer_local_spec(), Edit("value-full"))
        alone = count()
        compat.prepare_megatron()
        return before, alone, count()

    assert on_ranks(depths) == [([0, 0], [1, 1], [1, 1])]


def test_the_torch_format_is_guarded_and_keeps_its_edit_without_its_config(train):
    whole = train("--dirgeo-site value-full").losses
    folder = saved(train, "torch", "--dirgeo-site value-full", TORCH)
    log = in_stock(train, TORCH, "--load", folder).log
    assert (STOPPED in log or "this_checkpoint_needs_its_dirgeo_edit" in log) and "lm loss" not in log
    (folder / "iter_0000002/run_config.yaml").unlink()
    assert train(TORCH, "--load", folder).losses == whole[2:]


def test_without_dirgeo_the_guard_cannot_be_read(monkeypatch):
    stored = pickle.dumps(Guard("value-full"))
    monkeypatch.setitem(sys.modules, Guard.__module__, None)
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(stored)


def test_a_fine_tune_shows_both_edits_and_a_repeated_site_says_which_holds(train):
    folder = saved(train, "old", "--dirgeo-site value-full --dirgeo-layers 1: --dirgeo-parallel-scale 0.5")
    log = train("--dirgeo-site residual-mlp --dirgeo-site value-full --finetune --load", folder).log
    assert f"from {Edit('value-full', 0.5, layers='1:')} to {Edit('value-full')}" in log
    assert "The last value is used: value-full, and not residual-mlp" in log


def plant(folder, entry, value):
    """Point an entry of a distributed checkpoint at `value`."""
    index = pickle.loads((folder / ".metadata").read_bytes())
    torch.save([value], stream := io.BytesIO())
    (folder / "planted.distcp").write_bytes(stream.getvalue())
    for place in (place for key, place in index.storage_data.items() if entry in key.fqn):
        place.relative_path, place.offset, place.length = "planted.distcp", 0, len(stream.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize(
    ("entry", "flags", "ranks"),
    [
        ("common_state", ("",), 1),
        ("common_state", ("--use-checkpoint-args",), 1),
        ("rng_state", ("",), 2),
        ("rng_state", (zero(2),), 1),
        ("torch", (TORCH,), 1),
    ],
    ids=["arguments", "read early", "two ranks", "ZeRO", "torch format"],
)
def test_a_planted_object_is_refused_in_one_line_and_does_not_run(train, tmp_path, entry, flags, ranks):
    stored = [flag for flag in flags if flag != "--use-checkpoint-args"]
    folder = saved(train, "run", "--dirgeo-site none", *stored, ranks=ranks)
    payload = {"planted": MakesFolder(tmp_path / "ran")}
    if entry == "torch":
        torch.save(payload, next(folder.rglob("model_optim_rng.pt")))
    else:
        plant(folder / "iter_0000002", entry, payload)
    message = train.refusal(*flags, "--load", folder, ranks=ranks)
    assert "mkdir, which could run code" in message and len(message.splitlines()) == 1
    assert not (tmp_path / "ran").exists()
    if (
        flags == ("",) and ranks == 1
    ):  # it is a live one, and runs once the flag has turned off `unpickling_with`
        train.start("--dirgeo-trust-checkpoint --load", folder)[0].wait()
        assert (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("te", "flags"), [(OLDEST, ""), (CI_RELEASE, "--bf16 --fp8-format hybrid")])
def test_a_pickle_in_transformer_engines_state_does_not_run(train, tmp_path, te, flags):
    folder = saved(train, "run", "--dirgeo-site none", flags, te=te)
    state = torch.frombuffer(bytearray(pickle.dumps(MakesFolder(tmp_path / "ran"))), dtype=torch.uint8)
    plant(folder / "iter_0000002", "linear_qkv._extra_state", state)
    assert "mkdir, which could run code" in train.refusal(flags, "--load", folder, te=te)
    assert not (tmp_path / "ran").exists()
