"""Gets at what a network computes on the way to its outputs, through hooks."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from logitcache.errors import ConfigError
from logitcache.models.model import Model
from logitcache.models.output_kinds import FEATURES

Seen = dict[str, tuple[Tensor, Tensor]]  # by a layer's name: its input and its output


@contextlib.contextmanager
def watching(module: nn.Module, names: Iterable[str]) -> Iterator[Seen]:
    """Fills the mapping during one forward pass."""
    seen: Seen = {}

    def keep(name: str) -> Any:
        def hook(_: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
            output = output[0] if isinstance(output, tuple) else output
            seen[name] = inputs[0] if inputs else output, output

        return hook

    with contextlib.ExitStack() as handles:
        for name in names:
            handles.enter_context(module.get_submodule(name).register_forward_hook(keep(name)))
        yield seen


def sample(model: Model, names: Iterable[str]) -> Seen:
    """What these layers see of one blank image. Those that do not run are left out."""
    with watching(model.module, names) as seen:
        model.output_count()
    return seen


def classifiers(module: Any) -> list[str]:
    """The names of the layers that make the logits."""
    if hasattr(module, "get_classifier"):
        found = module.get_classifier()
        layers = list(found) if isinstance(found, tuple | list) else [found]
    else:
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)][-1:]
    return [name for name, layer in module.named_modules() if any(layer is each for each in layers)]


def features(seen: Seen, names: list[str]) -> Tensor:
    """The input of these classifiers; the mean where there are two."""
    return torch.stack([seen[name][0].flatten(1) for name in names]).mean(0)


def feature_size(model: Model) -> int:
    return model.output_count() if model.headless else _examined(model)[0]


def _examined(model: Model) -> tuple[int, Tensor]:
    """The size of a classifier's features, and its outputs for its example."""
    names = classifiers(model.module)
    with watching(model.module, names) as seen:
        outputs = model.try_on(model.example())
    rows = 1 if model.clip and model.clip.whole else model.frames
    if not names or len(seen) < len(names) or any(x.numel() != rows * x.shape[1] for x, _ in seen.values()):
        raise _hidden(model)
    return features(seen, names).shape[1], outputs


def sharing_copy(module: nn.Module, replaced: dict[int, Any]) -> nn.Module:
    """It shares the weights, and has other layers in place of those with these ids."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in module.parameters()} | replaced)


def can_be_copied(module: nn.Module) -> bool:
    try:
        sharing_copy(module, {})
    except (TypeError, RuntimeError):
        return False
    return True


def with_features(model: Model, *, shares_weights: bool = False) -> Model:
    """A copy whose outputs are the logits and then the features. The hook is pure, so it compiles and exports.

    One that `shares_weights` must stay on the model's device.
    """
    size, expected = _examined(model)
    module = sharing_copy(model.module, {}) if shares_weights else copy.deepcopy(model.module)
    for name in classifiers(module):
        module.get_submodule(name).register_forward_hook(lambda _, x, logits: torch.cat([logits, x[0]], 1))
    widened = replace(model, module=module)
    try:
        got = widened.try_on(model.example())[:, :-size]
    except ConfigError as error:
        raise _hidden(model) from error
    if got.shape != expected.shape or not torch.allclose(got, expected, rtol=1e-4, atol=1e-5):
        raise _hidden(model)
    return widened


def offers_embeddings(teachers: Sequence[Model]) -> bool:
    """Whether these are one classifier, whose features can be had beside its logits."""
    if len(teachers) > 1 or teachers[0].headless:
        return False
    try:
        with_features(teachers[0], shares_weights=True)
    except (ConfigError, TypeError, RuntimeError):  # the last two are from a module that cannot be copied
        return False
    return True


class _Last(nn.Module):
    def __init__(self, network: nn.Module, count: int) -> None:
        super().__init__()
        self.network, self._count = network, count

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)[:, -self._count :]


def features_alone(model: Model) -> Model:
    """The model itself if it is headless, else a headless copy."""
    if model.headless:
        return model
    return replace(model, module=_Last(with_features(model).module, feature_size(model)), classes=None, output=FEATURES)


def _hidden(model: Model) -> ConfigError:
    return ConfigError(
        f"{model.name} does not end in one linear layer on pooled features, so its embedding cannot be found. "
        "Give a module that returns the embedding, as logitcache.Teacher(module, headless=True)."
    )
