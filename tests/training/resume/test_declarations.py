"""A resume keeps each setting that is not typed, and makes a change only if it is declared."""

import shlex
import sys
from argparse import Namespace

import pytest

from megatron_ext.checkpoints.history import Change, History, history_of
from megatron_ext.checkpoints.locate import tokens_of
from megatron_ext.checkpoints.metadata import saved_arguments
from megatron_ext.run_record import RECORD, TOKENS, joined_curves, read_launches
from tests.support.layouts import DISTRIBUTED, EngineTrainer, stored_tensors, zero
from tests.support.ranks import on_ranks
from tests.support.training import TINY, Trainer
from tests.training.resume.corpus import remedy_in

slow = pytest.mark.slow
RUN = """--dirgeo-site value-full --num-layers 1 --qk-layernorm --rotary-base 50 --norm-epsilon 1e-2 --seed 3
    --adam-beta2 0.9 --hidden-dropout 0.1 --eod-mask-loss --train-iters 8 --min-lr 1e-4 --lr-decay-style WSD
    --lr-wsd-decay-iters 4 --lr-wsd-decay-style linear --lr-warmup-iters 2"""


class Bare(Trainer):
    """Gives a launch the flags of the test alone."""

    def arguments(self, *flags):
        words, board = super().arguments(*flags)
        return ["--num-workers", "0", "--log-interval", "1", *words[len(shlex.split(TINY)) + 2 :]], board


@pytest.fixture(scope="module")
def train(tokens, tmp_path_factory):
    return EngineTrainer(tokens, tmp_path_factory.mktemp("declarations"))


@pytest.fixture(scope="module")
def bare(tokens, tmp_path_factory):
    return Bare(tokens, tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def trunk(train):
    """The unbroken run, and the flags that load its third step."""
    whole = train(RUN, "--save-interval 3 --save", train.folder / "trunk")
    return whole, ("--ckpt-step 3 --load", train.folder / "trunk")


def rates(result):
    return list(result.curves["learning-rate"].values())


@pytest.mark.parametrize("more", ["", "--use-checkpoint-args", "--use-checkpoint-opt-param-scheduler --lr 1"])
def test_a_resume_needs_no_flag_but_the_folder(bare, trunk, more):
    whole, load = trunk
    resumed = bare(*load, more)
    assert (resumed.losses, rates(resumed)) == (whole.losses[3:], rates(whole)[3:])
    assert "kept from the checkpoint" in resumed.log and "dirgeo: WARNING" not in resumed.log


def test_one_launch_names_every_change_and_its_last_line_makes_them(train, trunk, tmp_path):
    whole, load = trunk
    changed = (
        RUN,
        *load,
        "--rotary-base 70 --adam-beta2 0.5 --lr 1e-3 --seed 4 --split 70,30,0 --save",
        tmp_path,
    )
    message = train.refusal(*changed, "--no-such-flag --dirgeo-site none --dirgeo-change rotry-base")
    for words in (
        "--no-such-flag is not a flag",
        "Use rotary-base if you meant that",
        "but the flags ask for none",
        "trained with --rotary-base 50, and this launch has --rotary-base 70",
        "trained with --adam-beta2 0.9, and this launch has --adam-beta2 0.5",
        "--seed 3 in place of 4",
        "validation set would include text that the model has trained on",
    ):
        assert words in message
    assert remedy_in(message) == "--dirgeo-change adam-beta2 lr rotary-base seed split"
    assert remedy_in(train.refusal(*changed, "--dirgeo-change adam_beta2,lr rotary-base seed")).endswith(
        "change split"
    )
    resumed = train(*changed, remedy_in(message), "--exit-interval 4")
    assert resumed.losses[0] != whole.losses[3] and rates(resumed) == [pytest.approx(1e-3)]
    history = history_of(tmp_path / "iter_0000004", saved_arguments(tmp_path / "iter_0000004"))
    assert {Change(3, "rotary_base", 50, 70), Change(3, "seed", 3, 4)} <= set(history.changes)
    assert len(train(*changed, "--exit-interval 5").losses) == 1  # it is the run's own setting now


@pytest.mark.parametrize(
    ("change", "is_possible"),
    [
        ("--add-qkv-bias --untie-embeddings-and-output-weights", True),
        ("--optimizer sgd", True),
        ("--hidden-size 64", False),
        ("--swiglu", False),
        *(
            pytest.param(flags, True, marks=slow)
            for flags in (
                *("--normalization RMSNorm", "--disable-bias-linear", "--mtp-num-layers 1"),
                "--squared-relu --no-bias-gelu-fusion",
                *(
                    "--position-embedding-type learned_absolute",
                    "--softmax-type learnable",
                    "--window-size 4,0",
                ),
                *(
                    "--decoupled-lr 1e-3",
                    "--apply-wd-to-qk-layernorm",
                    "--optimizer muon",
                    "--vocab-size 200",
                ),
                *("--seq-length 8", "--dataloader-type cyclic", "--override-ckpt-iteration 1", "--mock-data"),
                *(
                    "--train-iters 7",
                    "--iterations-to-skip 5",
                    "--padded-vocab-size 128",
                    "--reset-attention-mask",
                ),
                *("--phase-transition-iterations 3", "--lr-decay-style cosine", "--global-batch-size 4"),
            )
        ),
    ],
)
def test_a_refusal_offers_a_line_only_if_that_works(bare, trunk, change, is_possible):
    message = bare.refusal(*trunk[1], change)
    assert ("--dirgeo-change" in message) == is_possible, message
    if is_possible:
        assert bare(*trunk[1], change, remedy_in(message)).losses


def test_a_named_switch_is_turned_off_and_its_tensors_are_dropped(bare, trunk, tmp_path):
    bare(*trunk[1], "--dirgeo-change qk-layernorm --exit-interval 4 --save", tmp_path)
    assert not [key for key in stored_tensors(tmp_path / "iter_0000004") if "q_layernorm" in key]


def test_a_fine_tune_keeps_the_model_and_nothing_else(train, trunk):
    tune = "--num-layers 1 --train-iters 1 --finetune", *trunk[1]
    typed = train(*tune, "--qk-layernorm --rotary-base 50 --norm-epsilon 1e-2")
    kept = train(*tune, inspect=lambda context: context.optimizer.param_groups[0]["betas"])
    assert kept.losses == typed.losses and kept.values == [(0.9, 0.999)]
    assert remedy_in(train.refusal(*tune, "--rotary-base 70 --seed 9")) == "--dirgeo-change rotary-base"


def every_setting():
    """Return the settings that a resume neither keeps nor refuses, among all that a flag can set."""
    from pathlib import Path

    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.settings.definition import Part, is_read, part_of
    from megatron_ext.training.command_line import read_command_line
    from megatron_ext.training.resume.changes import Changes, GivenFlags
    from megatron_ext.training.resume.defaults import take_saved_settings
    from megatron_ext.training.resume.start import Start
    from megatron_ext.training.rules.declarations import undeclared_settings

    sys.argv[1:] = shlex.split(
        f"{TINY} --mock-data --num-experts 2 --lr-decay-style WSD --multi-latent-attention"
    )
    line = read_command_line()
    line.args.dirgeo_chose_vocab_size = False
    base, actions, forgotten, unrefused = vars(line.args), line.flags.actions, set(), set()
    for name, action in actions.items():
        if part_of(name) not in (Part.MODEL, Part.DATA, Part.OPTIMIZATION) or not is_read(name, base):
            continue
        value = (
            not base[name] if action.nargs == 0 else [7] if action.nargs or name.startswith("phase") else 7
        )
        start = Start(Path("run"), None, False, History("run"), arguments=Namespace(**base | {name: value}))
        take_saved_settings(args := Namespace(**base), GivenFlags(actions), start)
        forgotten |= set() if getattr(args, name) in (value, "7") else {name}
        changes = Changes.between(start, args := Namespace(**base), GivenFlags(actions, frozenset([name])))
        unrefused |= set() if list(undeclared_settings(changes, args, start)) else {name}
    return forgotten, unrefused


def test_every_flag_of_the_model_the_data_and_the_optimizer_is_kept_and_guarded():
    [(forgotten, unrefused)] = on_ranks(every_setting)
    assert forgotten == {"spec"}  # it names code
    by_content = (
        "data_path data_args_path per_split_data_args_path train_data_path valid_data_path test_data_path"
    )
    harmless = (
        "micro_batch_size decrease_batch_size_if_needed calculate_per_token_loss loss_scale pad_vocab_size"
    )
    assert unrefused == {*by_content.split(), *harmless.split(), "padded_vocab_size"}


@pytest.mark.parametrize(
    "engine", ["", pytest.param(DISTRIBUTED, marks=slow), zero(1)], ids=["plain", "distributed", "ZeRO"]
)
def test_new_betas_and_epsilon_take_effect(train, tmp_path, engine):
    """Adam's step is worked out again from the moments that the launch has saved."""
    run = "--dirgeo-site none --num-layers 1 --weight-decay 0 --save-interval 1 --save", tmp_path, engine
    reshardable = "--dist-ckpt-optim-fully-reshardable" if engine == DISTRIBUTED else ""
    train(*run, reshardable, "--exit-interval 1")
    new = "--adam-beta1 0.5 --adam-beta2 0.6 --adam-eps 1e-3 --dirgeo-change adam-beta1 adam-beta2 adam-eps"
    train(*run, reshardable, new, "--exit-interval 2")
    old, now = (stored_tensors(tmp_path / f"iter_000000{step}") for step in (1, 2))
    key = "decoder.layers.mlp.linear_fc2.weight"
    mean, square = (now[f"optimizer.state.{name}.{key}"].double() for name in ("exp_avg", "exp_avg_sq"))
    step = 3e-3 * mean / (1 - 0.5**2) / ((square / (1 - 0.6**2)).sqrt() + 1e-3)
    assert (old[key] - now[key]).flatten().tolist() == pytest.approx(step.flatten().tolist(), abs=1e-7)


@pytest.mark.parametrize(
    "change",
    [
        "--global-batch-size 16 --override-opt-param-scheduler",
        "--global-batch-size 4 --dirgeo-change global-batch-size --no-load-optim",
        pytest.param("--global-batch-size 6 --dirgeo-change global-batch-size", marks=slow),
        pytest.param("--no-load-optim", marks=slow),
    ],
)
def test_the_schedule_keeps_its_place_and_its_end(bare, trunk, tmp_path, change):
    whole, load = trunk
    first = bare(*load, change, "--exit-interval 5 --save", tmp_path)
    assert rates(first) + rates(bare("--save", tmp_path)) == pytest.approx(rates(whole)[3:])


def test_a_longer_run_needs_no_declaration_and_decays_at_its_new_end(train, bare, trunk):
    longer = train(RUN, "--train-iters 10")
    assert rates(bare(*trunk[1], "--train-iters 10")) == rates(longer)[3:]


def test_a_longer_run_does_not_warm_up_again(train, bare, tmp_path):
    train("--dirgeo-site none --num-layers 1 --lr-warmup-fraction 0.5 --exit-interval 4 --save", tmp_path)
    longer = "--train-iters 24 --exit-interval 6 --save", tmp_path
    assert rates(bare(*longer, remedy_in(bare.refusal(*longer)))) == pytest.approx([3e-3] * 2)


@pytest.mark.parametrize("batch", [16, pytest.param(4, marks=slow)])
def test_a_run_of_so_many_samples_ends_at_its_last_one(train, bare, tokens, tmp_path, batch):
    model = TINY.replace("--train-iters 6", "--train-samples 64").replace("constant", "linear")
    bare(model, "--num-layers 1 --dirgeo-site none --exit-interval 4 --data-path", tokens, "--save", tmp_path)
    rest = bare(f"--global-batch-size {batch} --dirgeo-change global-batch-size --save", tmp_path)
    assert len(rest.losses) == 32 // batch and rates(rest)[-1] == 0


def test_a_run_counts_its_own_tokens(train, tmp_path):
    run = "--dirgeo-site none --num-layers 1 --save", tmp_path / "run", "--dirgeo-record", tmp_path / RECORD
    train(*run, "--seq-length 4 --exit-interval 2")
    train(*run, "--seq-length 16 --dirgeo-change seq-length --exit-interval 3")
    train(
        *run,
        "--seq-length 8 --global-batch-size 2 --dirgeo-change seq-length global-batch-size --train-iters 4",
    )
    assert tokens_of(tmp_path / "run/iter_0000004") == 64 + 128 + 16
    assert joined_curves(read_launches(tmp_path / RECORD))[TOKENS] == {1: 32, 2: 64, 3: 192, 4: 208}


def test_a_ramp_must_end_within_the_run(train, trunk, tmp_path):
    assert "or pass --dirgeo-ramp-out 3 6." in train.refusal("--dirgeo-site value-full --dirgeo-ramp-out 3 7")
    branch = RUN, *trunk[1], "--dirgeo-change site --dirgeo-site none --exit-interval 4 --save", tmp_path
    assert "or pass --dirgeo-ramp-steps 4." in train.refusal(*branch, "--dirgeo-ramp-steps 5")
    train(*branch, "--dirgeo-ramp-steps 4")
    assert "Train for at least 8 steps" in train.refusal(
        *branch, "--train-iters 7 --dirgeo-change train-iters"
    )


@pytest.mark.parametrize("how", ["--load", "--use-checkpoint-args --pretrained-checkpoint"])
def test_a_module_that_a_checkpoint_names_is_imported_only_on_trust(train, tmp_path, how):
    (tmp_path / "own_layers.py").write_text(
        f"open({str(marker := tmp_path / 'ran')!r}, 'w').close()\n"
        "from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec\n"
        "spec = get_gpt_layer_local_spec()\n"
    )
    run, importable = "--num-layers 1 --exit-interval 1", {"before": lambda: sys.path.append(str(tmp_path))}
    train(run, "--dirgeo-site none --spec own_layers spec --save", tmp_path / "run", **importable)
    marker.unlink()
    assert "--spec own_layers spec, which makes Megatron import code" in train.refusal(
        run, how, tmp_path / "run", **importable
    )
    assert not marker.exists()
    train(run, "--dirgeo-trust-checkpoint", how, tmp_path / "run", **importable)
    assert marker.exists()
