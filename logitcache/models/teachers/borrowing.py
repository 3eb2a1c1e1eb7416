"""Gives the caller's modules back as they came, after a stage has run them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import nn

from logitcache.models.model import Teacher

_Stage = TypeVar("_Stage", bound=Callable[..., Any])


def leaves_untouched(*keys: str) -> Callable[[_Stage], _Stage]:
    """Decorates a stage whose config may hold modules under these keys, alone, in a `Teacher` or several at once."""

    def decorate(stage: Any) -> Any:
        @functools.wraps(stage)
        def run(config: Any, *arguments: Any, **keywords: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for key in keys:
                    value = getattr(config, key)
                    for each in value if isinstance(value, list | tuple) else [value]:
                        module = each.module if isinstance(each, Teacher) else each
                        if isinstance(module, nn.Module):
                            stack.enter_context(borrowed(module))
                return stage(config, *arguments, **keywords)

        return run

    return decorate


@contextlib.contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Puts back the modes, hooks, strides, devices, memory formats and `requires_grad`.

    Running the module itself, and not a copy, also suits one that cannot be copied.
    """
    with contextlib.ExitStack() as undo:
        for layer in module.modules():
            undo.callback(setattr, layer, "training", layer.training)
            if isinstance(layer, nn.Conv2d):
                undo.callback(setattr, layer, "stride", layer.stride)
            for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
                undo.callback(_refill, hooks, dict(hooks))
            for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
                undo.callback(setattr, layer, name, buffer)
        for parameter in module.parameters():
            undo.callback(_restore, parameter, parameter.data, parameter.grad, parameter.requires_grad)
            parameter.grad = None  # moving the module would move it in place
        yield


def _refill(hooks: dict[int, Any], content: dict[int, Any]) -> None:
    hooks.clear()
    hooks.update(content)


def _restore(parameter: nn.Parameter, data: Any, grad: Any, requires_grad: bool) -> None:
    parameter.data = data
    parameter.grad = grad
    parameter.requires_grad = requires_grad
