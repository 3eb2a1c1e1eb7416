"""A teacher's tensors as columns, and back."""

import math

import numpy as np
import torch
from torch import Tensor

from logitcache.cache.codec import Columns
from logitcache.cache.recorded import Output
from logitcache.errors import ConfigError, LogitcacheError

LEVELS = 255
_SQUARES = ((np.arange(LEVELS + 1) / LEVELS) ** 2).astype(np.float32)


def encode(output: Output, values: Tensor) -> Columns:
    """For a batch. It works on the tensor's device."""
    values, columns = values.detach().float(), output.columns
    if output.topk:
        parts = _ranked(output, _finite(output, values.reshape(len(values), output.shape[0], -1).softmax(1)))
    elif output.store == "int8":
        rows = _finite(output, values).reshape(len(values), columns[1].width, -1)
        scales = rows.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
        parts = (rows / scales).round(), scales
    elif _finite(output, values).half().isinf().any():
        raise ConfigError(f"'{output.name}' has values beyond 65,504, which fp16 cannot hold. Store it as int8.")
    else:
        parts = (values,)
    return {
        column.name: part.reshape(len(values), -1).to(getattr(torch, column.dtype)).cpu().numpy()
        for column, part in zip(columns, parts)
    }


def _finite(output: Output, values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise LogitcacheError(f"The teacher gave a '{output.name}' that is not finite. That batch was not stored.")
    return values


def _ranked(output: Output, probabilities: Tensor) -> tuple[Tensor, ...]:
    """A byte for the mass that is left out, and one for each class after the first: its ratio to the one before it.

    The bytes are square roots, so that small shares stay apart. A probability is within 0.003 for a `topk` of 2.
    """
    top, classes = probabilities.topk(output.topk, dim=1)
    rest = (1 - top.sum(1, keepdim=True)).clamp(min=0) * (output.topk < output.shape[0])
    shares = torch.cat([rest, top[:, 1:] / top[:, :-1].clamp(min=1e-30)], 1)
    return classes, (shares.sqrt() * LEVELS).round().to(torch.uint8).view(torch.int8)


def decode(output: Output, parts: list[np.ndarray]) -> Tensor:
    """From one item's columns, in float32. The mass that the top k leave out is spread evenly."""
    if not output.topk:
        values = parts[0].astype(np.float32)
        scaled = values.reshape(parts[1].size, -1) * parts[1].reshape(-1, 1) if output.store == "int8" else values
        return torch.from_numpy(scaled.reshape(output.shape))
    count, cells = output.shape[0], math.prod(output.shape[1:])
    top = _SQUARES.take(parts[1].view(np.uint8)).reshape(output.topk, cells)
    rest, top[0] = top[0].copy(), 1
    for rank in range(2, output.topk):
        top[rank] *= top[rank - 1]
    top *= (1 - rest) / top.sum(0)
    dense = np.empty((count, cells), np.float32)
    dense[:] = rest / max(count - output.topk, 1)
    dense.ravel()[parts[0].reshape(top.shape) * np.intp(cells) + np.arange(cells)] = top
    return torch.from_numpy(dense.reshape(output.shape))
