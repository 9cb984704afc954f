"""Checkpoints move between the backends. Transformer Engine (TE) is its real Python over the stand-in."""

import re

import pytest

from tests.support.layouts import DISTRIBUTED, MODELS, EngineTrainer, zero
from tests.support.on_te.releases import CI_RELEASE

RUN = "--dirgeo-site value-full --kv-channels 8 --train-iters 4 --save-interval 1"
LATENT = f"{MODELS['latent']} --qk-layernorm"
RESHARDABLE = f"{DISTRIBUTED} --dist-ckpt-optim-fully-reshardable"
# The local backend's final norm and its Adam are TE's wherever TE is installed.
BACKENDS = {
    "no TE": ("", None),
    "local": ("--transformer-impl local", CI_RELEASE),
    "TE": ("", CI_RELEASE),
}
slow = pytest.mark.slow


@pytest.fixture
def train(tokens, tmp_path):
    trainer = EngineTrainer(tokens, tmp_path)

    def on(backend, *flags, launch=trainer, **options):
        choice, te = BACKENDS[backend]
        return launch(RUN, choice, *flags, te=te, **options)

    on.refusal = lambda *args, **options: on(*args, launch=trainer.refusal, **options)
    on.outcome = lambda *args, **options: on(*args, launch=trainer.start, **options)[0].wait()
    return on


@pytest.mark.parametrize(
    "order",
    [("no TE", "TE", "local", "no TE"), pytest.param(("no TE", "local", "TE", "no TE"), marks=slow)],
    ids=" to ".join,
)
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(f"{LATENT} {MODELS['MoE']}", id="latent MoE"),
        *(pytest.param(MODELS[name], id=name, marks=slow) for name in ("GPT-2", "Llama")),
        pytest.param(f"{MODELS['MoE']} --moe-layer-freq 1", id="MoE", marks=slow),
        pytest.param(LATENT, id="latent", marks=slow),
        pytest.param("--bf16", id="bf16", marks=slow),
        pytest.param(RESHARDABLE, id="distributed optimizer", marks=slow),
    ],
)
def test_a_run_moves_from_backend_to_backend_with_its_optimizer(train, tmp_path, flags, order):
    """Each backend takes one step from the last one's checkpoint. The two orders make all six moves."""
    whole = train(order[0], flags, "--save", tmp_path / "1", inspect=adam_steps)
    loss, norm = (3e-3, 2e-2) if "--bf16" in flags else (1e-5, 1e-5)
    for step, backend in enumerate(order[1:], 1):
        source, target = tmp_path / str(step), tmp_path / str(step + 1)
        rest = train(
            backend, flags, f"--ckpt-step {step} --load", source, "--save", target, inspect=adam_steps
        )
        assert rest.losses == pytest.approx(whole.losses[step:], rel=loss)
        assert rest.grad_norms == pytest.approx(whole.grad_norms[step:], rel=norm)
        assert rest.values == whole.values == [{4}]


def adam_steps(context):
    """The count behind Adam's bias correction, wherever this Adam keeps it."""
    import torch

    adams = [wrapper.optimizer for wrapper in context.optimizer.chained_optimizers]
    return {
        int(holder["step"])
        for adam in adams
        for holder in (adam.state.values() if isinstance(adam, torch.optim.Adam) else adam.param_groups)
    }


@slow
@pytest.mark.parametrize(("saver", "loader"), [("no TE", "local"), ("local", "no TE")])
def test_the_distributed_optimizers_flat_state_moves_between_the_two_adams(train, tmp_path, saver, loader):
    whole = train(saver, DISTRIBUTED, "--save", tmp_path / "saved")
    rest = train(loader, DISTRIBUTED, "--ckpt-step 1 --load", tmp_path / "saved")
    assert rest.losses == pytest.approx(whole.losses[1:], rel=1e-5)


@slow
@pytest.mark.parametrize(("saver", "loader"), [((zero(1),), ()), ((), (zero(1),))], ids=["from", "to"])
def test_zero_state_moves_between_the_backends(train, tmp_path, saver, loader):
    whole = train("no TE", *saver, "--save", tmp_path / "saved")
    rest = train("TE", *loader, "--ckpt-step 1 --load", tmp_path / "saved")
    assert rest.losses == pytest.approx(whole.losses[1:], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (
            DISTRIBUTED,
            "--dist-ckpt-optim-fully-reshardable. The converted run is DIR/torch_dist. "
            "Or pass --no-load-optim",
        ),
        pytest.param("--ckpt-format torch", "--ckpt-convert-format torch_dist", marks=slow),
        pytest.param("--optimizer sgd", "Pass --no-load-optim", marks=slow),
    ],
)
def test_what_would_load_into_the_wrong_places_is_refused(train, tmp_path, flags, remedy):
    whole = train("no TE", flags, "--train-iters 2 --save", tmp_path / "saved")
    resume = flags, "--train-iters 2 --ckpt-step 1 --load", tmp_path / "saved"
    assert remedy in train.refusal("TE", *resume)
    if flags == DISTRIBUTED:  # the stand-in has no SGD to go on with
        assert train("TE", *resume, "--no-load-optim").losses == pytest.approx(whole.losses[1:], rel=1e-5)


@slow
@pytest.mark.parametrize(
    ("patch", "error"),
    [("translate_backend_keys", "_extra_state"), ("translate_adam_state", "bias_correction|step")],
)
def test_a_move_fails_without_its_patch(train, tmp_path, patch, error):
    def without_it():
        from tests.support.patches import leave_out

        leave_out(patch)

    train("no TE", "--train-iters 2 --save", tmp_path / "saved")
    resume = "--train-iters 2 --ckpt-step 1 --load", tmp_path / "saved"
    outcome = train.outcome("local", *resume, before=without_it)
    assert outcome.failed and re.search(rf"(Error|Exception).*({error})", outcome.log)


@pytest.mark.parametrize("kind", ["torch_dist", pytest.param("torch", marks=slow)])
def test_a_checkpoint_with_a_gpus_random_state_resumes_on_a_cpu(train, tmp_path, kind):
    def save_as_a_gpu_does():
        import torch
        from megatron.training import checkpointing

        from megatron_ext.compat.patching import wrap

        @wrap(checkpointing, "get_rng_state")
        def seeds_and_offsets(original, *args, **options):
            saved, philox = original(*args, **options), torch.zeros(16, dtype=torch.uint8)
            for entry in getattr(saved, "data", saved):
                entry["cuda_rng_state"] = philox
                entry["rng_tracker_states"] = dict.fromkeys(entry["rng_tracker_states"], philox)
            return saved

    flags = f"--ckpt-format {kind} --save-interval 2"
    whole = train("no TE", flags, "--save", tmp_path / "saved", before=save_as_a_gpu_does)
    rest = train("no TE", flags, "--ckpt-step 2 --load", tmp_path / "saved")
    assert rest.losses == whole.losses[2:]
    assert rest.log.count("another kind of device") == 1
