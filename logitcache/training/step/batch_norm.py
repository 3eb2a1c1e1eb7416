"""A convolution and its BatchNorm on the CPU, with as few passes over the maps as the layer allows."""

from typing import Any

import torch
from torch import Tensor, nn

from logitcache.training.step import pixel_rows
from logitcache.training.step.convolutions import as_gradient_of, convolve, gradients, is_pointwise

NORM_PRODUCTS = 24  # BatchNorm's passes over one value take as long as this many products within a matrix product
FEW_CHANNELS = 32
LARGE_MAPS = 1 << 19  # values; with fewer, more operators cost more than they save


def normalized(conv: nn.Conv2d, norm: Any, inputs: Tensor) -> Tensor:
    """`norm(conv(inputs))`, with no activation. `conv` has no bias, and `norm` has weights and running statistics."""
    pixels = inputs.numel() // conv.in_channels
    if not norm.training and pixels > conv.weight[0].numel():
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return convolve(conv, inputs, conv.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale)
    if norm.training and _covariance_pays(conv, pixels):
        return _ByCovariance.apply(inputs, conv.weight, norm.weight, norm.bias, norm)
    maps = convolve(conv, inputs, conv.weight, None)
    if norm.training and conv.out_channels <= FEW_CHANNELS and maps.numel() >= LARGE_MAPS:
        return _InLongRows.apply(maps, norm.weight, norm.bias, norm)
    return nn.BatchNorm2d.forward(norm, maps)


def _track(norm: Any, mean: Tensor, variance: Tensor, pixels: int) -> None:
    norm.num_batches_tracked.add_(1)
    momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    # Unseen by autograd, as in torch's own kernel: an earlier forward pass may have saved them.
    norm.running_mean.data.lerp_(mean, momentum)
    norm.running_var.data.lerp_(variance * (pixels / (pixels - 1)), momentum)


class _InLongRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        rows = pixel_rows.long(maps)
        columns = torch.batch_norm_update_stats(rows.flatten(1), None, None, 0)
        means, variances = (each.view(rows.shape[1:]) for each in columns)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        _track(norm, mean, variance, maps.numel() // len(mean))
        inverse = (variance + norm.eps).rsqrt()
        scale = weight * inverse
        context.save_for_backward(maps, mean, inverse, scale)
        shift = pixel_rows.along(rows, bias - mean * scale)
        return pixel_rows.as_maps(torch.addcmul(shift, rows, pixel_rows.along(rows, scale)), maps).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        maps, mean, inverse, scale = context.saved_tensors
        rows, given = pixel_rows.long(maps), pixel_rows.long(gradient)
        statistics = [pixel_rows.along(rows, each).flatten() for each in (mean, inverse)]
        sums = torch.ops.aten.native_batch_norm_backward(
            given.flatten(1), rows.flatten(1), None, None, None, *statistics, True, 0, [False, True, True]
        )
        of_weight, of_bias = (each.view(rows.shape[1:]).sum(0) for each in sums[1:])
        share = scale * (-len(mean) / maps.numel())
        slope = share * inverse * of_weight
        shift = pixel_rows.along(rows, share * of_bias - slope * mean)
        of_rows = torch.addcmul(shift, rows, pixel_rows.along(rows, slope))
        of_rows.addcmul_(given, pixel_rows.along(rows, scale))
        return pixel_rows.as_maps(of_rows, maps), of_weight, of_bias, None


def _covariance_pays(conv: nn.Conv2d, pixels: int) -> bool:
    narrow, wide = conv.in_channels, conv.out_channels
    products = narrow**2 * (2 / wide + 3 / pixels)  # that it adds for each value of the output
    return is_pointwise(conv) and wide >= 2 * narrow and pixels * wide >= LARGE_MAPS and products < NORM_PRODUCTS


class _ByCovariance(torch.autograd.Function):
    """The statistics of a 1×1 convolution's many outputs follow from the mean and covariance of its few inputs.

    So they are known beforehand, and BatchNorm folds into the weights as a frozen one does.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, kernel: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        matrix, rows = kernel.flatten(1), pixel_rows.long(inputs)
        mean = rows.mean(0).mean(0)
        centred = (rows - pixel_rows.along(rows, mean)).flatten(0, 1)
        crossed = matrix @ (centred.T @ centred / len(centred))  # the covariance of each output with each input
        variance = (crossed * matrix).sum(1).clamp_(min=0)
        _track(norm, matrix @ mean, variance, len(centred))
        inverse = (variance + norm.eps).rsqrt()
        scale = weight * inverse
        maps = pixel_rows.as_maps(centred, inputs)
        context.save_for_backward(maps, kernel, crossed, inverse, scale)
        return nn.functional.conv2d(maps, kernel * scale.view(-1, 1, 1, 1), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None]:
        maps, kernel, crossed, inverse, scale = context.saved_tensors
        matrix = kernel.flatten(1)
        folded, centred = matrix * scale[:, None], pixel_rows.of(maps)
        of_maps, of_folded = gradients(gradient, maps, folded[:, :, None, None])
        of_folded, of_bias = of_folded.flatten(1), pixel_rows.long(gradient).sum(0).sum(0)
        of_weight = (of_folded * matrix).sum(1) * inverse
        slope = (scale * inverse * of_weight)[:, None]
        of_matrix = of_folded * scale[:, None] - crossed * slope
        rows = pixel_rows.long(of_maps)
        rows.flatten(0, 1).addmm_(centred, matrix.T @ (matrix * slope), alpha=-1 / len(centred))
        rows.sub_(pixel_rows.along(rows, of_bias @ folded / len(centred)))
        return pixel_rows.as_maps(rows, maps), as_gradient_of(kernel, of_matrix), of_weight, of_bias, None
