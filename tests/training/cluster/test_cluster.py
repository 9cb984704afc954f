"""What the launch script does about a cluster's limits, and how it ends. No test here needs a GPU."""

import atexit
import os
import resource
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.ranks import Job

EDIT, SHARDS = "--dirgeo-site value-full --num-layers 1", 30
# The fixed validation set lets go of its indexes after the start, and the tests count files at the end.
ONE_STEP = "--train-iters 1 --eval-iters 1 --dirgeo-validation-tokens 0"


@pytest.fixture
def shards(tokens, tmp_path):
    prefixes = [tmp_path / f"shard-{index}" for index in range(SHARDS)]
    for prefix in prefixes:
        for suffix in ("bin", "idx"):
            Path(f"{prefix}.{suffix}").write_bytes(Path(f"{tokens}.{suffix}").read_bytes())
    return prefixes


def weighted(prefixes):
    return [word for prefix in prefixes for word in ("1", prefix)]


def limit_open_files(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def open_and_predicted(context):
    from megatron.training import get_run_config

    from megatron_ext.training.checks.data import files_held_open

    names = [path.resolve().name for path in Path("/proc/self/fd").iterdir()]
    of_shards = [name for name in names if name.startswith("shard-") or "-GPTDataset-" in name]
    return len(of_shards), files_held_open(get_run_config().data)


def test_a_blend_passes_the_soft_limit_on_open_files_and_is_refused_at_the_hard_one(train, shards):
    flags = EDIT, ONE_STEP, "--data-path", *weighted(shards)
    message = train.refusal(*flags, before=limit_open_files(200, 300))
    assert "270 open files" in message and "a limit of 300" in message and "--ulimit nofile" in message
    train(*flags)  # the indexes are mapped only once they are in the cache
    assert train(*flags, before=limit_open_files(200, 1000), inspect=open_and_predicted).values == [
        (270, 270)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "each"), [("--split 8,1,1", 12), ("--no-mmap-bin-files", 7)])
def test_open_files_are_counted_for_other_settings(train, shards, flags, each):
    flags = EDIT, ONE_STEP, flags, "--data-path", *weighted(shards)
    train(*flags)
    assert train(*flags, inspect=open_and_predicted).values == [(each * SHARDS, each * SHARDS)]


@pytest.mark.slow
def test_open_files_are_counted_for_a_blend_per_split(train, shards):
    arguments, _ = train.arguments(EDIT, ONE_STEP)
    for flag in ("--data-path", "--split"):
        del arguments[arguments.index(flag) : arguments.index(flag) + 2]
    for flag, prefixes in (("--train-data-path", shards[:20]), ("--valid-data-path", shards[20:])):
        arguments += [flag, *map(str, weighted(prefixes))]
    train.arguments = lambda: (arguments, Path(arguments[arguments.index("--tensorboard-dir") + 1]))
    train()
    assert train(inspect=open_and_predicted).values == [(6 * SHARDS, 6 * SHARDS)]


def log_the_teardown():
    """Megatron frees its CUDA graphs at this stage of `destroy_model_parallel`."""
    import torch.distributed as dist
    from megatron.core import parallel_state

    destroy = dist.destroy_process_group

    def logged(group=None):
        print("teardown:", "world" if group is None else "group")
        destroy(group)

    dist.destroy_process_group = logged
    stage = parallel_state.TeardownStage.RELEASE_CUDA_GRAPHS
    parallel_state.register_model_parallel_teardown(stage, lambda: print("teardown: graphs"))


def teardown_in(log):
    steps = [line.split()[1] for line in log.splitlines() if line.startswith("teardown:")]
    return [step for index, step in enumerate(steps) if steps[index - 1 : index] != [step]]


def on_first_step(action):
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training.checks.preflight import Preflight

    Preflight.on_train_step_end = lambda self, context: action()


@pytest.mark.parametrize(
    "way_out",
    [
        "--exit-signal-handler",
        pytest.param("--train-iters 1", marks=pytest.mark.slow),
        pytest.param("--exit-interval 1", marks=pytest.mark.slow),
        pytest.param("--exit-duration-in-mins -1", marks=pytest.mark.slow),
    ],
)
def test_graphs_are_freed_before_any_process_group(train, way_out):
    def before():
        log_the_teardown()
        if "signal" in way_out and os.environ["RANK"] == "1":
            on_first_step(lambda: os.kill(os.getpid(), signal.SIGTERM))

    result = train(EDIT, way_out, ranks=2, before=before)
    assert len(result.losses) == 1
    assert teardown_in(result.log) == ["graphs", "group", "world"] * 2


@pytest.mark.slow
def test_a_rank_that_exits_alone_does_not_wait_for_the_others(train):
    def before():
        log_the_teardown()
        on_first_step(lambda: sys.exit(3) if os.environ["RANK"] == "1" else time.sleep(600))

    outcome = train.start(EDIT, ranks=2, before=before)[0].wait()
    assert outcome.codes[1] == 3 and not teardown_in(outcome.log)


@pytest.mark.parametrize(("graphs", "code"), [("local", -signal.SIGALRM), ("none", 0)])
def test_after_a_failure_under_cuda_graphs_a_hanging_exit_is_cut_short(graphs, code):
    def fail_then_hang():
        from argparse import Namespace

        from megatron_ext.training.cluster import shutdown

        shutdown.SECONDS_TO_EXIT_AFTER_A_FAILURE = 1
        others = {"optimizer_cuda_graph": False, "exit_signal_handler_for_training": False}
        atexit._clear()
        with pytest.raises(MemoryError), shutdown.Shutdown(Namespace(cuda_graph_impl=graphs, **others)):
            raise MemoryError
        assert signal.alarm(0) == 0  # a script that catches the error can go on
        atexit._run_exitfuncs()
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            time.sleep(30)

    assert Job(fail_then_hang).wait().codes == [code]


def test_the_signal_handler_that_hangs_under_cuda_graphs_is_refused(train):
    message = train.refusal(EDIT, "--exit-signal-handler-for-training --cuda-graph-impl local")
    assert "Use --exit-signal-handler," in message


def test_a_node_is_prepared_before_it_connects(train, tmp_path):
    """One launch on two ranks, which count as two nodes since the CPU counts as one device."""
    (tmp_path / "adapters/mlx5_0").mkdir(parents=True)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)

    def as_on_hopper():
        from megatron_ext.compat import prepare_megatron
        from megatron_ext.training.checks import machine

        prepare_megatron()
        from megatron.training import arguments

        arguments.get_device_arch_version = lambda: 9  # so Megatron insists on the variable
        os.environ["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
        machine.ADAPTERS, machine.DEVICES = tmp_path / "adapters", tmp_path / "no devices"
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))

    def locked_memory(context):
        return resource.getrlimit(resource.RLIMIT_MEMLOCK)

    flags = EDIT, "--train-iters 1 --tensor-model-parallel-size 2"
    result = train(*flags, ranks=2, before=as_on_hopper, inspect=locked_memory)
    assert "dirgeo: set CUDA_DEVICE_MAX_CONNECTIONS=1" in result.log
    assert result.log.count("dirgeo: WARNING: InfiniBand on") == 1
    assert all(soft == hard for soft, hard in result.values)


def test_a_transformer_engine_that_cannot_import_is_refused_by_name(train):
    def too_old():
        import torch

        from megatron_ext.training.checks import machine

        torch.cuda.is_available = lambda: True
        vars(torch.jit).pop("script", None)
        machine.version_of = lambda package: "2.19.0+abc"

    assert "2.19.0+abc does not import on torch" in train.refusal(before=too_old)
