"""Train a dense GPT on one rank with Megatron alone, as the baseline of `benchmarks.startup`.

Megatron's own pretrain_gpt.py is not in its wheel. Without a GPU, Megatron runs only with dirgeo's patches.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch


def main() -> None:
    if not torch.cuda.is_available():
        from megatron_ext.compat import prepare_megatron

        prepare_megatron()
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, pretrain
    from megatron.training.arguments import parse_and_validate_args
    from megatron.training.datasets.providers import build_gpt_datasets
    from megatron.training.global_vars import set_run_config
    from megatron.training.losses import build_loss_func

    args = parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    set_run_config(config)
    loss = build_loss_func(config)

    def forward_step(data: Iterator[dict[str, torch.Tensor]], model: Any) -> Any:
        batch = {name: tensor.cuda() for name, tensor in next(data).items()}
        output = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
        return output, partial(loss, batch["loss_mask"], model=model)

    pretrain(config, build_gpt_datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
