"""Choose each rank's GPU. By default, Megatron uses the GPU whose index is the local rank."""

import os
from argparse import Namespace

import torch

from ...errors import DirgeoError

RANKS_OF_A_LAUNCHER = {"LOCAL_WORLD_SIZE": "--nproc-per-node", "LOCAL_SIZE": "--num_gpus"}
"""torchrun and deepspeed show the same GPUs to all their ranks. Each sets one of these variables."""


def choose_gpu(args: Namespace) -> None:
    """Use GPU 0 if a scheduler shows each rank only its own GPU. Refuse a node that has too few GPUs."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else None
    if gpus is None or args.external_gpu_device_mapping:
        return
    for variable, flag in RANKS_OF_A_LAUNCHER.items():
        if (ranks := int(os.environ.get(variable, 0))) > gpus:
            raise DirgeoError(
                f"The launcher started {ranks} ranks on a node that shows {gpus} GPUs, and each rank needs "
                f"its own GPU. Pass {flag} {gpus} to the launcher."
            )
    if gpus == 1:
        # Not Megatron's --external-gpu-device-mapping, which a checkpoint would pass on to other jobs.
        args.local_rank = 0
    elif args.local_rank >= gpus:
        raise DirgeoError(
            f"This process has the local rank {args.local_rank}, but it sees only {gpus} GPUs. Start one "
            "rank for each GPU: under Slurm, set --ntasks-per-node and --gpus-per-node to the same number."
        )
