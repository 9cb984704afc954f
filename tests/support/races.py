"""Make a weight that is read before its gather has ended give NaN, as gloo's timing never would."""

from contextlib import contextmanager
from types import SimpleNamespace

ONE_BUCKET_EACH = (
    "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 1"
)


def poison_until_awaited():
    """For `before`. From the optimizer's step until a bucket is awaited, the other ranks' parts are NaN."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron.core.distributed import param_and_grad_buffer as buffers
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    gather, copy = buffers.dist_all_gather_func, DistributedOptimizer._copy_main_params_to_model_params
    coalesce, deferred = buffers._coalescing_manager, []

    def copy_and_poison(optimizer):
        copy(optimizer)
        for buffer in optimizer.buffers:
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                for rank, part in enumerate(bucket.param_data.data.chunk(group.size())):
                    if rank != group.rank():
                        part.fill_(float("nan"))

    def defer(output, own, group, async_op):
        deferred.append(lambda: gather(output.data, own.data.clone(), group=group))

    @contextmanager
    def gather_when_awaited(group, async_ops=False):
        if not is_gathering:
            with coalesce(group, async_ops=async_ops) as manager:
                yield manager
            return
        own = []
        handle = SimpleNamespace(wait=lambda: [run() for run in own])
        yield handle
        own += deferred
        deferred.clear()
        if not async_ops:
            handle.wait()

    start, is_gathering = buffers._ParamAndGradBucketGroup.start_param_sync, []

    def start_gather(*args, **kwargs):
        is_gathering.append(True)
        start(*args, **kwargs)
        is_gathering.pop()

    buffers.dist_all_gather_func, buffers._coalescing_manager = defer, gather_when_awaited
    buffers._ParamAndGradBucketGroup.start_param_sync = start_gather
    DistributedOptimizer._copy_main_params_to_model_params = copy_and_poison
