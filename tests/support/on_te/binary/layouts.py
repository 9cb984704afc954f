"""What a layout's name says about memory. cuDNN takes strides from the name, and never from a tensor.

"sbhd_sb2hd" is two contiguous buffers: queries `[s, b, h, d]`, and keys and values `[s, b, 2, h, d]`.
"""

import torch

from .memory import require, uninitialised


def axes_of(layout):
    """The order of the axes of each tensor in the layout: "sbh3d" gives "sbhd" three times."""
    return [axes for buffer in layout.split("_") for axes in [_letters(buffer)] * _tensors_in(buffer)]


def allocate(layout, shapes, dtype, device=None):
    """Uninitialised tensors of these shapes. Those that the layout interleaves are views of one buffer."""
    tensors = []
    for buffer in layout.split("_"):
        count = _tensors_in(buffer)
        shape, *others = map(tuple, shapes[len(tensors) :][:count])
        require(len(shape) == len(_letters(buffer)), f"{shape} does not have the axes {buffer}")
        require(all(other == shape for other in others), f"{buffer} needs tensors of one shape")
        if count == 1:
            tensors.append(uninitialised(shape, dtype, device))
        else:
            axis = buffer.index(str(count))
            whole = uninitialised((*shape[:axis], count, *shape[axis:]), dtype, device)
            tensors += [whole.select(axis, index) for index in range(count)]
    return tensors


def require_layout(layout, *tensors):
    expected = allocate(layout, [x.shape for x in tensors], tensors[0].dtype, torch.device("meta"))
    for x, model in zip(tensors, expected, strict=True):
        same = all(n <= 1 or a == b for n, a, b in zip(x.shape, x.stride(), model.stride(), strict=True))
        require(same, f"{tuple(x.shape)} with strides {x.stride()} would be read as {layout}")
        require(x.data_ptr() % 16 == 0, "a tensor does not start at a multiple of 16 bytes")


def _letters(buffer):
    return "".join(filter(str.isalpha, buffer))


def _tensors_in(buffer):
    return int("".join(filter(str.isdigit, buffer)) or 1)
