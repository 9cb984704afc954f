"""The run's record says what Megatron's own log says, and more."""

import json
import math
import re

import pytest

from megatron_ext import DirgeoError, Edit
from megatron_ext.errors import Diverged
from megatron_ext.experiments.flags import Flags
from megatron_ext.run_record import RECORD, joined_curves, read_launches, record_fault
from tests.experiments.simulated import write_launch
from tests.support.ranks import on_ranks
from tests.support.training import Trainer, write_tokens


def test_a_pipeline_records_every_step_as_tensorboard_has_them(train, tmp_path):
    def show_eight_gpus():
        from types import SimpleNamespace

        from megatron_ext.training.cluster import hardware

        cuda = SimpleNamespace(device_count=lambda: 8, is_available=lambda: False)
        hardware.torch = SimpleNamespace(cuda=cuda, distributed=hardware.torch.distributed)

    flags = "--pipeline-model-parallel-size 2 --eval-iters 1 --eval-interval 3 --dirgeo-log-interval 2"
    trunk = tmp_path / "trunk"
    train(flags, "--dirgeo-site none --exit-interval 2 --save-interval 2 --save", trunk, ranks=2)
    [stopped] = read_launches(tmp_path / "tensorboard-1" / RECORD)
    assert (stopped.ending, stopped.first_losses) == ("stopped", {})

    branch = "--dirgeo-site value-full --dirgeo-change-edit --dirgeo-ramp-steps 2 --save-interval 9"
    places = "--load", trunk, "--save", tmp_path / "branch", "--dirgeo-record", tmp_path / "record"
    result = train(flags, branch, *places, ranks=2, before=show_eight_gpus)
    assert result.log.count("shows 8 GPUs and runs 2 of this job's ranks") == 1
    [launch] = read_launches(tmp_path / "record")
    [(before, after)] = re.findall(r"loss from (\S+) to (\S+), which the ramp", result.log)
    assert before == f"{launch.first_losses['lm loss validation']:.3f}" != after
    assert (launch.start, launch.last_step, launch.ending, launch.edit) == (
        2,
        6,
        "finished",
        Edit("value-full"),
    )
    assert launch.curves.pop("tokens") == {step: step * 8 * 16 for step in (3, 4, 5, 6)}
    assert all(0 < seconds < 60 for seconds in launch.curves.pop("iteration-time").values())
    assert {"lm loss", "lm loss validation", "grad-norm", *result.geometry} == launch.curves.keys()
    layers = [curve[4] for tag, curve in result.geometry.items() if "mlp-parallel-ratio" in tag]
    summary = [result.curves[f"dirgeo-summary/mlp-parallel-ratio/{x}"][4] for x in ("min", "mean", "max")]
    assert summary == pytest.approx([min(layers), sum(layers) / 4, max(layers)])
    assert result.curves["dirgeo-summary/parallel-scale"] == {4: 0.5, 6: 0}
    for tag, curve in launch.curves.items():
        assert curve == pytest.approx(result.curves[tag], rel=1e-6), tag
    assert launch.hardware["ranks"] == 2 and launch.peak_memory > 1e8 and launch.first_losses
    lines = [json.loads(line) for line in next((tmp_path / "record").iterdir()).read_text().splitlines()]
    assert [line["scales"][0] for line in lines if "scales" in line] == [1, 0.5, 0, 0]
    assert lines[1]["started_from"]["checkpoint"] == str(trunk / "iter_0000002")


def test_every_validation_set_is_recorded(tokens, tmp_path):
    class WithTwoSets(Trainer):
        def arguments(self, *flags):
            words, board = super().arguments(*flags)
            kept = Flags(words).without("--data-path", "--split")
            return [
                *kept,
                "--train-data-path",
                str(tokens),
                "--valid-data-path",
                str(tokens),
                str(other),
            ], board

    def two_sets():
        from megatron.training.callbacks import CallbackManager

        trigger = CallbackManager.trigger
        CallbackManager.trigger = lambda self, name: (
            name == "on_eval_end" and print("EVAL END"),
            trigger(self, name),
        )

    other = write_tokens(tmp_path / "other", seed=1)
    flags = (
        "--full-validation --multiple-validation-sets --eval-iters 1 --eval-micro-batch-size 1 "
        "--eval-global-batch-size 1"
    )
    small = "--dirgeo-site none --train-iters 1 --num-layers 1 --seq-length 512 --max-position-embeddings 512"
    result = WithTwoSets(tokens, tmp_path)(flags, small, "--global-batch-size 2", before=two_sets)
    [launch] = read_launches(tmp_path / "tensorboard-1" / RECORD)
    tags = "lm loss validation-0", "lm loss validation-1"
    assert [launch.curves[tag][1] for tag in tags] == pytest.approx([result.curves[tag][1] for tag in tags])
    assert result.log.count("EVAL END") == 1, "Megatron now reports each set, so on_each_validation can go"


def test_megatron_has_no_error_of_its_own_for_a_nan():
    def kind_of_error():
        from megatron.core.rerun_state_machine import RerunMode, RerunStateMachine

        from megatron_ext.compat import prepare_megatron

        prepare_megatron()
        with pytest.raises(RuntimeError) as caught:
            RerunStateMachine(mode=RerunMode.DISABLED).validate_result(math.nan, math.isnan, "NaN")
        return caught.type

    assert on_ranks(kind_of_error) == [RuntimeError], "name_divergence can go"


def test_a_step_is_written_only_once_the_gpu_has_reached_it(tmp_path):
    def record():
        from types import SimpleNamespace as Bag

        import torch

        from megatron_ext.training import recorder

        arrived, lines = [], []

        class Event(recorder._HostEvent):
            def query(self):
                return bool(arrived)

        recorder._HostEvent, state = Event, Bag(iteration=0, consumed_train_samples=0)
        recorder.get_train_state = lambda: state
        keeper = recorder.Recorder(
            Bag(args=Bag(dirgeo_record="x", seq_length=2), ramp=None, edit=Edit("none")), 0
        )
        keeper.history = recorder.History("run")
        keeper.writer = Bag(write=lambda **line: lines.append((line["step"], line["tokens"])))
        for _ in range(3):
            context = Bag(train_state=state, loss_dict={"lm loss": torch.ones(1)}, grad_norm=torch.ones(1))
            keeper.on_train_step_start(context)
            keeper.on_train_step_end(context)
            state.iteration, state.consumed_train_samples = (
                state.iteration + 1,
                state.consumed_train_samples + 4,
            )
        before = list(lines)
        arrived.append(1)
        keeper.on_log(context)
        return before, lines

    assert on_ranks(record) == [([], [(1, 8), (2, 16), (3, 24)])]


def test_a_record_that_is_cut_anywhere_gives_the_steps_before_the_cut(tmp_path):
    path = write_launch(tmp_path, Edit("none"), 1, [5, 4, math.inf], ending="finished")
    whole, counts = path.read_bytes(), []
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length] + b"\0" * (length % 2 * 50))
        losses = list(joined_curves(read_launches(path.parent)).get("lm loss", {}).values())
        assert losses == [5, 4, math.inf][: len(losses)]
        counts.append(len(losses))
    assert counts == sorted(counts) and {*counts} == {0, 1, 2, 3}
    path.write_bytes(whole.replace(b'"version": 1', b'"version": 2', 1))
    with pytest.raises(DirgeoError, match="Upgrade dirgeo"):
        read_launches(path.parent)


def test_the_first_rank_to_fail_names_the_cause(tmp_path):
    import time

    folder = tmp_path / RECORD
    record_fault(folder, time.time(), DirgeoError("No such flag."))
    started = time.time()
    write_launch(tmp_path, Edit("none"), 1, [5])
    record_fault(folder, started, Diverged("A NaN."))
    record_fault(folder, started, RuntimeError("Connection closed by peer"))
    assert [(x.ending, x.cause, x.has_trained) for x in read_launches(folder)] == [
        ("failed", "No such flag.", False),
        ("diverged", "A NaN.", True),
    ]
