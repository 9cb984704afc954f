"""Start the engine. The loop, the schedule, the logs and the checkpoints stay Megatron's."""

import os
from functools import partial
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from megatron.core import mpu
from megatron.core.optimizer import OptimizerConfig, _get_param_groups
from megatron.core.utils import unwrap_model
from megatron.training import get_args

from ...compat.fixes.zero import install_engine
from ...errors import DirgeoError, explaining
from ...mcore.borrowed_weights import borrowings
from .config import ZERO, is_offloaded
from .model import ZeroModel
from .optimizer import ZeroOptimizer

# DeepSpeed asks for the grid by names that Megatron no longer has.
GRID = SimpleNamespace(
    get_data_parallel_group=mpu.get_data_parallel_group,
    get_data_parallel_rank=mpu.get_data_parallel_rank,
    get_data_parallel_world_size=mpu.get_data_parallel_world_size,
    get_model_parallel_group=mpu.get_tensor_model_parallel_group,
    get_model_parallel_rank=mpu.get_tensor_model_parallel_rank,
    get_model_parallel_world_size=mpu.get_tensor_model_parallel_world_size,
)


def use_engine(settings: dict[str, Any]) -> None:
    """Have the next `pretrain` train with ZeRO."""
    install_engine(ZeroModel, partial(_start, settings))


def _start(
    settings: dict[str, Any],
    config: OptimizerConfig,
    chunks: list[ZeroModel],
    config_overrides: Any,
    **_: Any,
) -> ZeroOptimizer:
    [model] = chunks
    for name, parameter in model.module.named_parameters():
        if parameter.dtype != config.params_dtype:
            raise DirgeoError(
                f"ZeRO would round {name} to 16 bits, but Megatron keeps that parameter in fp32. Drop "
                "--deepspeed."
            )
    adam = _adam(settings, config, _get_param_groups(chunks, config, config_overrides))
    _keep_megatrons_device()
    deepspeed.init_distributed(torch.distributed.get_backend())
    if settings[ZERO]["stage"] == 3:
        _partition(model.module, settings, config.params_dtype)
    engine, *_ = deepspeed.initialize(model=model.module, optimizer=adam, config=settings, mpu=GRID)
    model.attach(engine)
    return ZeroOptimizer(engine, model, config)


def _keep_megatrons_device() -> None:
    """Make DeepSpeed use the GPU that Megatron chose.

    DeepSpeed picks its GPU by LOCAL_RANK, and asserts that Open MPI's variable has the same value.
    """
    args = get_args()
    os.environ["LOCAL_RANK"] = str(0 if args.external_gpu_device_mapping else args.local_rank)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = os.environ["LOCAL_RANK"]


def _adam(settings: dict[str, Any], config: OptimizerConfig, groups: list[dict[str, Any]]) -> Any:
    options = {
        "lr": config.lr,
        "betas": (config.adam_beta1, config.adam_beta2),
        "eps": config.adam_eps,
        "weight_decay": config.weight_decay,
    }
    if not (is_offloaded(settings, "optimizer") and settings.get("zero_force_ds_cpu_optimizer", True)):
        adam = torch.optim.AdamW if config.decoupled_weight_decay else torch.optim.Adam
        return adam(groups, fused=True, **options)
    remedy = 'Put "zero_force_ds_cpu_optimizer": false in the DeepSpeed config to use torch\'s Adam.'
    with explaining("DeepSpeed could not build its CPU Adam", remedy):
        return DeepSpeedCPUAdam(groups, adamw_mode=config.decoupled_weight_decay, **options)


def _partition(module: torch.nn.Module, settings: dict[str, Any], dtype: torch.dtype) -> None:
    """Partition the model for ZeRO-3, one parameter at a time.

    The engine would first move all parameters to the GPU, and a large model may not fit there.
    """
    deepspeed.zero.Init(
        module=module,
        data_parallel_group=mpu.get_data_parallel_group(),
        remote_device="cpu" if is_offloaded(settings, "param") else None,
        config_dict_or_path=settings,
        dtype=dtype,
        mpu=GRID,
    )
    module.cuda(torch.cuda.current_device())  # the buffers
    for each in borrowings(module):
        for weight in each.weights:
            deepspeed.zero.register_external_parameter(each.borrower, weight)
    gpt = unwrap_model(module)
    if gpt.share_embeddings_and_output_weights:
        # Multi-token prediction runs the embedding again, and ZeRO frees it before the output layer reads it.
        deepspeed.zero.register_external_parameter(gpt.output_layer, gpt.shared_embedding_or_output_weight())
