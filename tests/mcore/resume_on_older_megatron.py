"""Save and resume with Megatron 0.19's or 0.20's own loop: `resume_on_older_megatron.py FOLDER`.

Each launch is a forked child, so that Megatron is imported once. It prints each one's exit status.
"""

import os
import signal
import sys
import traceback
from contextlib import suppress

import torch

from megatron_ext import Edit
from megatron_ext.compat import prepare_megatron

FLAGS = """
--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --max-position-embeddings 8
--micro-batch-size 1 --train-iters 2 --lr 1e-3 --eval-iters 0 --eval-interval 9 --save-interval 1
--tokenizer-type NullTokenizer --vocab-size 16 --padded-vocab-size 128
--mock-data --num-workers 0 --no-save-optim --no-load-optim
--no-save-rng --no-load-rng --transformer-impl local --distributed-backend gloo --no-rope-fusion
--no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm
"""


def train(edit, flags):
    import torch.distributed as dist
    from megatron.core.enums import ModelType
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.training import argument_utils, global_vars, pretrain
    from megatron.training.arguments import parse_and_validate_args

    from megatron_ext.mcore import add_edit

    sys.argv[1:] = f"{FLAGS} {flags}".split()
    args = parse_and_validate_args()
    model = argument_utils.gpt_config_from_args(args)
    if edit:
        model.transformer_layer_spec = add_edit(get_gpt_layer_local_spec(), Edit(edit))

    def forward(batches, model):
        tokens = torch.arange(8)[None]
        return model(tokens, tokens, None, labels=tokens), lambda x: (x.mean(), {"lm loss": x.mean()[None]})

    def datasets(counts, **unused):
        return list(range(8)), None, None

    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    if hasattr(global_vars, "set_run_config"):  # from 0.20 on
        global_vars.set_run_config(config)
        global_vars.initialize_runtime_services(args, training=True)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward, store=dist.HashStore())


def launch(name, edit, flags, **variables):
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)
        os.environ.update(variables)
        try:
            train(edit, flags)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    print(f"\nstatus of {name}: {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}")
    with suppress(ProcessLookupError):  # 0.19's save leaves a process, which would keep our output open
        os.killpg(child, signal.SIGKILL)


if __name__ == "__main__":
    prepare_megatron()
    import megatron.core.datasets.utils
    import megatron.training

    megatron.core.datasets.utils.compile_helpers = lambda: None  # the wheel has them compiled

    for old, kind in ("value-full", "torch_dist"), (None, "torch"):
        run, kind = f"{sys.argv[1]}/{kind}", f"--ckpt-format {kind}"
        launch("the save", old, f"{kind} --save {run} --train-iters 1")
        launch("the same edit", old, f"{kind} --load {run}")
        launch("another edit", "residual-mlp", f"{kind} --load {run}")
        declared = {"DIRGEO_CHANGE_EDIT": str(Edit("residual-mlp"))}
        launch("a declared edit", "residual-mlp", f"{kind} --load {run}", **declared)
        launch("a fine-tune", "residual-mlp", f"{kind} --pretrained-checkpoint {run}")
