"""The kernels behind `FusedAdam` and Megatron's gradient clipping. Each takes lists of tensors."""

import torch

from .memory import FLOATS, kernel, require, require_contiguous, require_dtype, write

__all__ = [
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
]


@kernel
def multi_tensor_scale(chunk_size, overflow, lists, scale):
    for source, target in _side_by_side(lists):
        if not source.isfinite().all():
            overflow.data.fill_(1)
        write(target, source.float() * scale)


@kernel
def multi_tensor_scale_tensor(chunk_size, overflow, lists, scale):
    require_dtype([torch.float32], scale)
    multi_tensor_scale(chunk_size, overflow, lists, scale.item())


@kernel
def multi_tensor_l2norm(chunk_size, overflow, lists, per_tensor):
    squares = torch.stack([x.float().square().sum() for (x,) in _side_by_side(lists)])
    if not squares.isfinite().all():
        overflow.data.fill_(1)
    return squares.sum(0, keepdim=True).sqrt(), squares.sqrt() if per_tensor else torch.empty(0)


@kernel
def multi_tensor_adam(chunk_size, skip, lists, lr, beta1, beta2, eps, step, adamw, correct_bias, decay):
    """The lists are gradients, parameters, both moments and, optionally, fp32 copies of the parameters."""
    require(len(lists) in (4, 5), "Adam takes four or five lists")
    for masters in lists[4:]:
        require_dtype([torch.float32], *masters)
    require_dtype([torch.float32, torch.bfloat16], *lists[2], *lists[3])
    corrections = [1 - beta**step if correct_bias else 1 for beta in (beta1, beta2)]
    for gradient, parameter, mean, mean_square, *master in _side_by_side(lists):
        weight, gradient = [parameter, *master][-1].float(), gradient.float()
        if not adamw:
            gradient = gradient + decay * weight
        new_mean = beta1 * mean.float() + (1 - beta1) * gradient
        new_mean_square = beta2 * mean_square.float() + (1 - beta2) * gradient.square()
        update = new_mean / corrections[0] / ((new_mean_square / corrections[1]).sqrt() + eps)
        weight = weight - lr * (update + decay * weight if adamw else update)
        write(mean, new_mean)
        write(mean_square, new_mean_square)
        for copy in (parameter, *master):
            write(copy, weight)


@kernel
def multi_tensor_adam_capturable(
    chunk_size, skip, lists, lr, beta1, beta2, eps, step, adamw, correct_bias, decay, inverse_scale
):
    """It reads the rate and the step from the GPU's memory, so that a replay finds new ones."""
    require(torch.is_tensor(lr) and torch.is_tensor(step), "the rate and the step must be tensors")
    require_dtype([torch.float32], lr, inverse_scale)
    require_dtype([torch.int32], step)
    if not skip.item():
        multi_tensor_scale(chunk_size, skip.clone(), [lists[0], lists[0]], inverse_scale.item())
        numbers = lr.item(), beta1, beta2, eps, step.item()
        multi_tensor_adam(chunk_size, skip, lists, *numbers, adamw, correct_bias, decay)


def _side_by_side(lists):
    """The kernel reads every tensor of a list in the dtype of its first, and sizes from the first list."""
    for tensors in lists:
        require_dtype(FLOATS, *tensors)
        require_contiguous(*tensors)
        require([x.numel() for x in tensors] == [x.numel() for x in lists[0]], "the lists differ in sizes")
    return zip(*([x.view(-1) for x in tensors] for tensors in lists), strict=True)
