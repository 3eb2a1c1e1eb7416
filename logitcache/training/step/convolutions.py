"""Convolutions on the CPU, by other operators where torch's own choice is slow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitcache.training.step import pixel_rows

MANY_CHANNELS = 64
STRIP = 3  # oneDNN has a kernel for the gradient of depthwise weights up to this width, on AVX2 and AVX-512 alike


def is_pointwise(conv: nn.Conv2d) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def _is_wide_depthwise(conv: nn.Conv2d) -> bool:
    width = conv.kernel_size[1]
    return (
        1 < conv.groups == conv.in_channels == conv.out_channels
        and width > STRIP
        and (conv.kernel_size, conv.padding, conv.dilation) == ((width, width), (width // 2, width // 2), (1, 1))
        and conv.stride in ((1, 1), (2, 2))
    )


def convolve(conv: nn.Conv2d, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What the layer gives with these parameters. It pads with zeros."""
    if is_pointwise(conv) and _product_pays(conv, inputs):
        return _Product.apply(inputs, weight, bias)
    if _is_wide_depthwise(conv):
        return _WideDepthwise.apply(inputs, weight, bias, conv.stride[0])
    return functional.conv2d(inputs, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def gradients(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    stride: int = 1,
    padding: tuple[int, int] = (0, 0),
    wanted: tuple[bool, bool] = (True, True),
) -> tuple[Tensor, Tensor]:
    """Those of a convolution's inputs and of its weights."""
    groups = inputs.shape[1] // weight.shape[1]
    return torch.ops.aten.convolution_backward(
        gradient, inputs, weight, None, (stride, stride), padding, (1, 1), False, (0, 0), groups, (*wanted, False)
    )[:2]


def as_gradient_of(weight: Tensor, values: Tensor) -> Tensor:
    """DDP wants a gradient to have its weight's strides even along the sides of length 1, where they mean nothing."""
    values = values.view_as(weight)
    sides = zip(weight.shape, weight.stride(), values.stride())
    return values.as_strided(weight.shape, [wanted if length == 1 else own for length, wanted, own in sides])


def _product_pays(conv: nn.Conv2d, inputs: Tensor) -> bool:
    """oneDNN reorders the weights in every call. But on AMD's processors it alone uses AVX-512."""
    if inputs.shape[2:] == (1, 1):
        return True
    is_wide = min(conv.in_channels, conv.out_channels) >= MANY_CHANNELS
    return is_wide and inputs.stride(1) == 1 and not torch.cpu.get_capabilities().get("avx512_f")


class _Product(torch.autograd.Function):
    """A 1×1 convolution as a matrix product. As one node, it spares autograd six views."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return pixel_rows.as_maps(functional.linear(pixel_rows.of(inputs), weight.flatten(1), bias), inputs).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted, rows = context.saved_tensors, context.needs_input_grad, pixel_rows.of(gradient)
        return (
            pixel_rows.as_maps(rows @ weight.flatten(1), inputs) if wanted[0] else None,
            as_gradient_of(weight, rows.T @ pixel_rows.of(inputs)) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class _WideDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.stride = stride
        return functional.conv2d(inputs, weight, bias, stride, weight.shape[3] // 2, groups=len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), stride, wanted = context.saved_tensors, context.stride, context.needs_input_grad
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        padding = weight.shape[3] // 2
        return (
            gradients(gradient, inputs, weight, stride, (padding, padding), (True, False))[0] if wanted[0] else None,
            _weight_gradient(gradient, inputs, weight, stride) if wanted[1] else None,
            gradient.sum((0, 2, 3)) if wanted[2] else None,
            None,
        )


def _weight_gradient(gradient: Tensor, inputs: Tensor, weight: Tensor, stride: int) -> Tensor:
    """A few columns of the weights at a time, each as a narrow convolution of the inputs that those columns meet."""
    size, height = weight.shape[3], inputs.shape[2]
    padding = size // 2
    # The kernel pads rows itself only by whole strides, and only those of an input as high as the weights.
    rows = padding if height < size + stride - 1 or padding % stride else 0
    strips = []
    for first in range(0, size, STRIP):
        columns = max(min(STRIP, size - first), stride)
        left, span = first - padding, (gradient.shape[3] - 1) * stride + columns
        met = _window(inputs, rows, left, span)
        strip = weight.new_empty(len(weight), 1, size, columns)
        strips.append(gradients(gradient, met, strip, stride, (padding - rows, 0), (False, True))[1])
    return as_gradient_of(weight, torch.cat(strips, 3)[..., :size])


def _window(inputs: Tensor, rows: int, left: int, span: int) -> Tensor:
    """`span` columns from `left` on, with zeros where there are none, and `rows` of zeros above and below."""
    count, channels, height, width = inputs.shape
    window = inputs.new_empty(count, height + 2 * rows, span, channels).permute(0, 3, 1, 2)
    first = min(max(-left, 0), span)
    last = max(min(width - left, span), first)
    if rows:
        window.zero_()
    else:
        window[..., :first] = window[..., last:] = 0
    window[:, :, rows : rows + height, first:last] = inputs[..., left + first : left + last]
    return window
