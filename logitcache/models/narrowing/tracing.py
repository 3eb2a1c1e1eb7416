"""Follows a forward pass operator by operator, and notes which tensor dimensions must be narrowed together."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "detach", "alias"}
# Beside those that torch tags as pointwise:
_ELEMENTWISE = {"_to_copy", "clone", "expand", "copy", "hardswish", "hardtanh", "hardsigmoid", "_prelu_kernel"}
_REDUCTIONS = {"mean", "sum", "amax", "amin"}
_SPATIAL = ("pool2d", "pad2d", "upsample_")


@dataclass(eq=False)
class Axis:
    """One dimension of one or more tensors."""

    size: int


Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class Product:
    """A convolution or a matrix product. Its cost is proportional to the sizes of `outputs` and `inputs`."""

    layer: str
    macs: int  # for the whole batch
    outputs: Axis
    inputs: Axis | None  # the weight's dimension that it sums over; None for groups, which keep their size


@dataclass(frozen=True)
class Join:
    """A concatenation."""

    layer: str
    whole: Axis
    parts: Axes


@dataclass
class Trace:
    tensors: dict[str, Axes] = field(default_factory=dict)  # of each parameter and buffer
    ties: list[tuple[Axis, Axis]] = field(default_factory=list)  # both keep the same leading share
    joins: list[Join] = field(default_factory=list)
    groups: list[tuple[Axis, int]] = field(
        default_factory=list
    )  # it has so many groups, which are kept or dropped whole
    fixed: list[tuple[Axis, str | None]] = field(default_factory=list)  # with the layer to blame, if there is one
    products: list[Product] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)  # layers that multiply activations with each other


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


@contextlib.contextmanager
def running_layers(module: nn.Module) -> Iterator[list[str]]:
    """The names of the layers that are running, outermost first. An exception leaves them in the list."""
    stack: list[str] = []

    def leave(*_: Any) -> None:
        stack.pop()

    with contextlib.ExitStack() as handles:
        for name, layer in module.named_modules():
            label = name or type(module).__name__
            handles.enter_context(layer.register_forward_pre_hook(lambda *_, label=label: stack.append(label)))
            handles.enter_context(layer.register_forward_hook(leave))
        yield stack


def trace(module: nn.Module, images: Tensor, watched: Sequence[str] = ()) -> Trace:
    """The module's outputs keep their sizes, and so do the inputs and outputs of the `watched` layers."""
    with running_layers(module) as stack, contextlib.ExitStack() as handles, torch.no_grad():
        tracer = _Tracer(module, stack)
        for name in ("", *watched):
            handles.enter_context(module.get_submodule(name).register_forward_hook(tracer.keep_whole))
        with tracer:
            module(images)
    return tracer.trace


class _Tracer(TorchDispatchMode):
    """Each rule gets an operator's arguments and its first result, and returns the axes of that result."""

    def __init__(self, module: nn.Module, layers: list[str]) -> None:
        super().__init__()
        self.trace = Trace()
        self._layers = layers
        self._axes = WeakIdKeyDictionary()
        for name, tensor in named_tensors(module).items():
            self._axes[tensor] = self.trace.tensors[name] = tuple(map(Axis, tensor.shape))

    def keep_whole(self, _: nn.Module, inputs: Any, outputs: Any) -> None:
        for tensor in _tensors((inputs, outputs)):
            self._fix(self._of(tensor))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        outputs = _tensors(result)
        axes = self._follow(operator, args, outputs[0]) if outputs else None
        if axes is not None:
            self._axes[outputs[0]] = axes
            return result
        for tensor in _tensors((args, kwargs)):  # an operator with no rule may do anything to the channels
            self._fix(self._of(tensor), self._layers[-1])
        for tensor in outputs:
            self._axes[tensor] = self._fresh(tensor.shape, self._layers[-1])
        return result

    def _follow(self, operator: Any, args: Any, output: Tensor) -> Axes | None:
        name = operator.overloadpacket.__name__.removesuffix("_")
        if name == "convolution":
            return self._convolution(args, output)
        if name in ("mm", "addmm"):
            return self._matrix_product(args, output)
        if name in ("bmm", "baddbmm") or "attention" in name:
            self.trace.attention.append(self._layers[-1])
            return None
        if name.startswith("new_"):  # it takes only the type and the device of its argument
            return self._fresh(output.shape, self._layers[-1])
        if "batch_norm" in name:
            return self._batch_norm(args)
        if name in _ELEMENTWISE or torch.Tag.pointwise in operator.tags:
            return self._broadcast(_tensors(args), output)
        if name in _RESHAPES or (name == "as_strided" and args[0].shape == output.shape):
            return self._reshape(args[0], output)
        if name in ("t", "transpose", "permute"):
            return self._permute(name, args)
        if name in _REDUCTIONS and len(args) > 1 and args[1]:
            return self._reduce(args[0], args[1], output)
        if name == "constant_pad_nd":
            return self._last_dimensions(args[0], output, len(args[1]) // 2)
        if any(part in name for part in _SPATIAL):
            return self._last_dimensions(args[0], output, 2)
        if name == "cat":
            return self._concatenate(args[0], args[1] if len(args) > 1 else 0, output)
        return None

    def _convolution(self, args: Any, output: Tensor) -> Axes | None:
        images, weight, bias, transposed, groups = args[0], args[1], args[2], args[6], args[8]
        if transposed or weight.ndim != 4:
            return None
        batch, channels, *pixels = self._of(images)
        outputs, inputs, *kernel = self._of(weight)
        self._fix([*pixels, *kernel])
        if bias is not None:
            self._tie(outputs, self._of(bias)[0])
        if groups == 1:
            self._tie(channels, inputs)
        else:
            self._fix([inputs])
            self._tie(channels, outputs)
            self.trace.groups.append((outputs, groups))
        macs = output.numel() * weight[0].numel()
        self.trace.products.append(Product(self._layers[-1], macs, outputs, inputs if groups == 1 else None))
        return (batch, outputs, *self._fresh(output.shape[2:]))

    def _matrix_product(self, args: Any, output: Tensor) -> Axes:
        *bias, left, right = args
        rows, features = self._of(left)
        inputs, outputs = self._of(right)
        self._fix([rows])
        self._tie(features, inputs)
        if bias:
            self._tie(outputs, self._of(bias[0])[-1])
        self.trace.products.append(Product(self._layers[-1], output.numel() * inputs.size, outputs, inputs))
        return rows, outputs

    def _batch_norm(self, args: Any) -> Axes:
        batch, channels, *others = axes = self._of(args[0])
        self._fix([batch, *others], self._layers[-1])
        for statistic in _tensors(args[1:]):
            self._tie(channels, self._of(statistic)[0])
        return axes

    def _broadcast(self, tensors: list[Tensor], output: Tensor) -> Axes:
        axes = tuple(map(Axis, output.shape))
        for tensor in tensors:
            for given, result in zip(reversed(self._of(tensor)), reversed(axes)):
                if given.size == result.size:
                    self._tie(given, result)
        return axes

    def _reshape(self, tensor: Tensor, output: Tensor) -> Axes:
        """A dimension lives on if it stays whole, or if those after it are flattened into it."""
        starts = {math.prod(output.shape[:dim]): dim for dim, size in enumerate(output.shape) if size > 1}
        axes: dict[int, Axis] = {}
        for dim, axis in enumerate(self._of(tensor)):
            new = starts.get(math.prod(tensor.shape[:dim]))
            if axis.size > 1 and new is not None and output.shape[new] % axis.size == 0:
                axes[new] = Axis(output.shape[new])
                self._tie(axis, axes[new])
            else:
                self._fix([axis], self._layers[-1])
        return tuple(axes.get(dim) or self._fresh([size], self._layers[-1])[0] for dim, size in enumerate(output.shape))

    def _permute(self, name: str, args: Any) -> Axes:
        axes = list(self._of(args[0]))
        if name == "permute":
            return tuple(axes[dim] for dim in args[1])
        first, second = args[1:] or (0, -1)
        axes[first], axes[second] = axes[second], axes[first]
        return tuple(axes)

    def _reduce(self, tensor: Tensor, dims: list[int], output: Tensor) -> Axes:
        axes = self._of(tensor)
        reduced = sorted({dim % tensor.ndim for dim in dims})
        self._fix([axes[dim] for dim in reduced], self._layers[-1])
        if output.ndim < tensor.ndim:
            return tuple(axis for dim, axis in enumerate(axes) if dim not in reduced)
        return tuple(self._fresh([1])[0] if dim in reduced else axis for dim, axis in enumerate(axes))

    def _last_dimensions(self, tensor: Tensor, output: Tensor, count: int) -> Axes:
        axes, first = self._of(tensor), tensor.ndim - count
        self._fix(axes[first:], self._layers[-1])
        return (*axes[:first], *self._fresh(output.shape[first:], self._layers[-1]))

    def _concatenate(self, tensors: list[Tensor], along: int, output: Tensor) -> Axes | None:
        if any(tensor.ndim != output.ndim or not tensor.numel() for tensor in tensors):
            return None
        if len(tensors) == 1:
            return self._of(tensors[0])
        axes = tuple(map(Axis, output.shape))
        for dim, parts in enumerate(zip(*map(self._of, tensors))):
            if dim == along % output.ndim:
                self.trace.joins.append(Join(self._layers[-1], axes[dim], parts))
            else:
                self.trace.ties += [(axes[dim], part) for part in parts]
        return axes

    def _of(self, tensor: Tensor) -> Axes:
        if tensor not in self._axes:  # the images, or a constant
            self._axes[tensor] = self._fresh(tensor.shape)
        return self._axes[tensor]

    def _fresh(self, sizes: Sequence[int], blame: str | None = None) -> Axes:
        """Axes that keep their sizes."""
        axes = tuple(map(Axis, sizes))
        self._fix(axes, blame)
        return axes

    def _fix(self, axes: Sequence[Axis], blame: str | None = None) -> None:
        self.trace.fixed += [(axis, blame) for axis in axes]

    def _tie(self, first: Axis, second: Axis) -> None:
        self.trace.ties.append((first, second))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
