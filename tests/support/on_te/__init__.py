"""Run Transformer Engine's (TE's) real, unmodified Python on a machine with no GPU.

    python -m tests.support.on_te SCRIPT FLAGS...
    python -m tests.support.on_te -m MODULE FLAGS...
    torchrun --nproc-per-node 2 -m tests.support.on_te SCRIPT FLAGS...
    deepspeed --no_local_rank --module tests.support.on_te SCRIPT FLAGS...

`DIRGEO_TEST_TE=2.15.0` picks the release, and `DIRGEO_TEST_GPU=8.0` the compute capability that TE is told.
In a test, pass `te=CI_RELEASE` to `train` or `on_ranks`.

Only compiled code is replaced, by the plain torch in `binary/`. So a result says nothing about the real
kernels, streams, NCCL, or speed. FP8 is there with one scale for each tensor, and no finer. CUDA graphs have
a stand-in of their own: pass `before=cuda_graphs.install`.
"""
