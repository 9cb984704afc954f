"""Check the launch script's flags and count the model's parameters, with no memory for them and no GPU.

`COUNT_PARAMETERS=1 RECIPE` runs this with the recipe's flags. It takes any others just as well.
"""

import io
import sys
from contextlib import redirect_stdout

import torch

from megatron_ext import DirgeoError
from megatron_ext.compat import prepare_megatron

# One process builds the whole model. Only the vocabulary's padding depends on the layout.
ONE_RANK = [f"--{kind}-model-parallel-size=1" for kind in ("tensor", "pipeline", "expert")]
ONE_RANK += ["--context-parallel-size=1"]
# Megatron's own layers name their device, and so escape the meta device, unless they are built for a CPU.
NO_WEIGHTS = ["--use-cpu-initialization", "--no-initialization"]


def build_on_meta_device() -> torch.nn.Module:
    prepare_megatron()
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training.global_vars import set_run_config
    from megatron.training.initialize import initialize_megatron
    from megatron.training.models.gpt import GPTModelBuilder

    from megatron_ext.training.configure import configure

    sys.argv += [*ONE_RANK, *NO_WEIGHTS]
    config = configure().config
    config.model.transformer.init_model_with_meta_device = True  # as a flag, it is refused without a GPU
    set_run_config(config)
    initialize_megatron(allow_no_cuda=True, store=torch.distributed.HashStore())
    with torch.device("meta"):
        return GPTModelBuilder(config.model).build_model(ProcessGroupCollection.use_mpu_process_groups())


def main() -> None:
    try:
        with redirect_stdout(io.StringIO()):  # Megatron lists a thousand settings
            model = build_on_meta_device()
    except DirgeoError as error:
        sys.exit(f"dirgeo: {error}")
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    total = sum(sizes.values())
    embeddings = sum(size for name, size in sizes.items() if name.startswith(("embedding.", "output_layer.")))
    print(f"{total:,} parameters, {total - embeddings:,} without the embeddings and the output layer")


if __name__ == "__main__":
    main()
