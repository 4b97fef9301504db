"""Faster ways for a CPU to do the same arithmetic. They replace torch's calls, so models stay plain modules."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOST_TOKENS, _MOST_TRAINED_TOKENS = 2000, 600  # with more, the attention matrices take too much memory
_QUERIES_IN_A_CHUNK = 384  # so that their attention weights for a few thousand tokens fit a core's cache


def fast_kernels(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Return a context in which some of torch's CPU operations are replaced by faster equivalents."""
    if device.type != "cpu":
        return nullcontext()
    return _Float32Kernels() if dtype == torch.float32 else _HalfKernels()


class _HalfKernels(TorchFunctionMode):
    """Attention as two plain products, which is over twice as fast as torch's fused CPU kernel.

    With AMX that kernel has products of its own, so it is kept for inference and for many tokens.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and _is_plain_attention(args, kwargs):
            queries, keys, values = args
            # The softmax ignores what all keys share, and without that part the scores lose less in rounding.
            keys = keys - keys.mean(dim=-2, keepdim=True)
            queries = queries * queries.shape[-1] ** -0.5
            if _has_many_tokens(keys):
                return _ChunkedAttention.apply(queries, keys, values)
            return (queries @ keys.mT).softmax(dim=-1) @ values
        return func(*args, **kwargs)


class _Float32Kernels(TorchFunctionMode):
    """Sends 3 x 3 convolutions of tiny feature maps to `_SmallConvolution`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and len(args) == 7 and _is_small_convolution(*args):
            maps, weight, _, stride, padding, _, _ = args
            return _SmallConvolution.apply(maps, weight, stride[0], padding[0])
        return func(*args, **(kwargs or {}))


def _is_plain_attention(args: Any, kwargs: dict[str, Any]) -> bool:
    has_options = len(args) != 3 or any(isinstance(each, Tensor) or each for each in kwargs.values())
    if has_options:
        return False
    keys = args[1]
    if _has_many_tokens(keys):
        # Chunked attention needs the shape (images, heads, tokens, width), and cannot broadcast.
        return all(each.ndim == 4 and each.shape[:2] == keys.shape[:2] for each in args) and not torch.cpu._init_amx()
    return keys.requires_grad or not torch.cpu._init_amx()


def _has_many_tokens(keys: Tensor) -> bool:
    return keys.shape[-2] > (_MOST_TRAINED_TOKENS if keys.requires_grad else _MOST_TOKENS)


class _ChunkedAttention(torch.autograd.Function):
    """Attention for one chunk of an image's queries at a time. The backward pass recomputes each chunk's weights."""

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys, values = (each.to(values.dtype).contiguous() for each in (queries, keys, values))
        context.save_for_backward(queries, keys, values)
        result = values.new_empty(*queries.shape[:-1], values.shape[-1])
        for image, chunk in _chunks(queries):
            result[image, :, chunk] = (queries[image, :, chunk] @ keys[image].mT).softmax(dim=-1) @ values[image]
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = context.saved_tensors
        gradient = gradient.contiguous()
        # The chunks' gradients are summed in float32, as rounding after each chunk would add up.
        query_gradient, key_gradient, value_gradient = (torch.zeros(each.shape) for each in (queries, keys, values))
        for image, chunk in _chunks(queries):
            chunk_queries, chunk_gradient = queries[image, :, chunk], gradient[image, :, chunk]
            weights = (chunk_queries @ keys[image].mT).softmax(dim=-1)
            score_gradient = torch._softmax_backward_data(chunk_gradient @ values[image].mT, weights, -1, weights.dtype)
            query_gradient[image, :, chunk] = score_gradient @ keys[image]
            key_gradient[image] += score_gradient.mT @ chunk_queries
            value_gradient[image] += weights.mT @ chunk_gradient
        return query_gradient, key_gradient, value_gradient


def _chunks(queries: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield an image's index and a slice of its queries, until all are covered."""
    for image, first in product(range(len(queries)), range(0, queries.shape[-2], _QUERIES_IN_A_CHUNK)):
        yield image, slice(first, first + _QUERIES_IN_A_CHUNK)


def _is_small_convolution(
    maps: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    plain = bias is None and groups == 1 and dilation == (1, 1) and padding == (1, 1) and stride in ((1, 1), (2, 2))
    if not plain or weight.shape[2:] != (3, 3) or maps.shape[1] < 64:
        return False
    return max(maps.shape[2:]) <= stride[0] * (3 if weight.requires_grad and torch.is_grad_enabled() else 2)


class _SmallConvolution(torch.autograd.Function):
    """A convolution as one matrix product for each pair of an output cell and an input cell.

    On a network's last, tiny maps most taps fall on the padding. This skips them, where oneDNN does not.
    """

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        cells = _cells_first(maps)  # (height, width, images, channels)
        taps = weight.permute(2, 3, 0, 1)  # (kernel row, kernel column, out channels, in channels)
        height, width = cells.shape[:2]
        kernel = len(taps)
        rows, columns = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        context.links = []  # each output cell, with an input cell that it reads and the tap between them
        for row, column, i, j in product(range(rows), range(columns), range(kernel), range(kernel)):
            y, x = row * stride + i - padding, column * stride + j - padding
            if 0 <= y < height and 0 <= x < width:
                context.links.append(((row, column), (y, x), (i, j)))
        context.save_for_backward(cells, taps)
        result = maps.new_zeros(rows, columns, len(maps), len(weight))
        for target, source, tap in context.links:
            result[target].addmm_(cells[source], taps[tap].T)
        return _images_first(result)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        cells, taps = context.saved_tensors
        gradient = _cells_first(gradient)
        cell_gradients, tap_gradients = torch.zeros_like(cells), torch.zeros_like(taps)
        for target, source, tap in context.links:
            cell_gradients[source].addmm_(gradient[target], taps[tap])
            tap_gradients[tap].addmm_(gradient[target].T, cells[source])
        return _images_first(cell_gradients), tap_gradients.permute(2, 3, 0, 1), None, None


def _cells_first(maps: Tensor) -> Tensor:
    return maps.permute(2, 3, 0, 1).contiguous()


def _images_first(cells: Tensor) -> Tensor:
    return cells.permute(2, 3, 0, 1).clone(memory_format=torch.channels_last)
