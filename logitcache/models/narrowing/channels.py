"""Runs a convolutional network at narrower widths, and cuts it to them. A narrower layer keeps its first channels."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn

from logitcache.errors import ConfigError, first_line, some
from logitcache.models import macs
from logitcache.models.model import Model
from logitcache.models.narrowing import pruned, tracing
from logitcache.models.narrowing.coupling import FIXED, Coupling, Layout

MULTIPLE = 8  # of channels, which vector units and tensor cores want
FEWEST_CHOICES = 4  # a layer with fewer multiples than this gets a finer unit

Counts = Sequence[int] | np.ndarray  # the channels of each width
EXAMPLES = 2  # views in a trace


class Channels:
    """A model's widths, and where each of them appears in its tensors."""

    def __init__(self, model: Model, watched: Sequence[str] = ()) -> None:
        """The inputs and outputs of the `watched` layers stay whole. Refuses a model that cannot be narrowed."""
        images = _examples(model)
        trace = tracing.trace(copy.deepcopy(model.module).cpu().eval(), images, watched)
        if trace.attention:
            raise ConfigError(
                f"{model.name} cannot be narrowed: its layer {trace.attention[0]} multiplies activations with each "
                "other, as attention does. Take a convolutional network, or make this one smaller with model_kwargs."
            )
        coupling = Coupling(trace)
        self.widths = coupling.widths
        self.obstacles = coupling.obstacles
        if not self.widths:
            raise ConfigError(f"{model.name} cannot be narrowed. {self.obstacles_text() or 'It has no inner layers.'}")
        self.full = np.array([width.channels for width in self.widths])
        self.units = np.array([_unit(width.channels, width.block) for width in self.widths])
        self.shapes = {name: torch.Size(axis.size for axis in axes) for name, axes in trace.tensors.items()}

        self.layouts: dict[str, dict[int, Layout]] = {}
        """For each tensor that can be narrowed, the layout of the dimensions that can."""
        self.summed: dict[str, int] = {}
        """For each weight that sums over a width, that dimension. Zeros there switch a channel off."""
        summed = {product.inputs for product in trace.products}
        for name, axes in trace.tensors.items():
            for dim, layout in enumerate(map(coupling.layout, axes)):
                if any(segment.width != FIXED for segment in layout):
                    self.layouts.setdefault(name, {})[dim] = layout
                    if axes[dim] in summed:
                        self.summed[name] = dim

        self.cost_matrix = np.zeros((len(self.widths) + 1,) * 2)
        """The MACs are s @ this @ s, where s holds each width's share of its channels and then a 1."""
        for product in trace.products:
            outputs = self._shares(coupling.layout(product.outputs))
            inputs = self._shares(coupling.layout(product.inputs) if product.inputs else ())
            self.cost_matrix += product.macs / EXAMPLES * np.outer(outputs, inputs)
        self.cost_matrix[FIXED, FIXED] += macs.count(model) - self.cost_matrix.sum()
        self._prove(model)

    def obstacles_text(self) -> str:
        if not self.obstacles:
            return ""
        return f"The channels of {some(self.obstacles, 3)} stay whole: such a layer splits, shifts or mixes them."

    def macs(self, counts: Any) -> float:
        shares = np.append(counts / self.full, 1)
        return float(shares @ self.cost_matrix @ shares)

    def rounded(self, share: float) -> np.ndarray:
        """This share of every width, to the nearest unit."""
        if share >= 1:
            return self.full.copy()
        units = np.maximum(np.round(self.full * share / self.units), 1).astype(int)
        return np.minimum(units * self.units, self.full)

    def sliced(self, name: str, tensor: Tensor, counts: Counts) -> Tensor:
        for dim, layout in self.layouts.get(name, {}).items():
            parts = tensor.split([segment.size for segment in layout], dim)
            kept = [
                part if width == FIXED else part.narrow(dim, 0, int(size * counts[width] // self.full[width]))
                for part, (width, size) in zip(parts, layout)
            ]
            tensor = torch.cat(kept, dim) if len(kept) > 1 else kept[0]
        return tensor

    def cut(self, module: nn.Module, counts: Counts) -> None:
        """Narrows a module of the full widths for good."""
        tensors = tracing.named_tensors(module)
        pruned.put(module, {name: self.sliced(name, tensors[name], counts) for name in self.layouts})

    def narrowed(self, model: Model, counts: Counts) -> Model:
        module = copy.deepcopy(model.module)
        self.cut(module, counts)
        return self.described(replace(model, module=module))

    def described(self, model: Model) -> Model:
        """A model that has been cut, with the arguments that build it again."""
        return replace(model, arguments=pruned.with_shapes(model.arguments, self.shapes, model.module))

    def counts_in(self, weights: Mapping[str, Tensor]) -> np.ndarray:
        """The widths to which these weights have been cut."""
        counts = self.full.copy()
        for name in self.layouts.keys() & weights.keys():
            for dim, ((width, size), *others) in self.layouts[name].items():
                if not others:
                    counts[width] = self.full[width] * weights[name].shape[dim] // size
        return counts

    def run_sliced(self, module: nn.Module, counts: Counts, images: Tensor) -> Any:
        """Runs a module of the full widths as if it had been cut. BatchNorm's statistics are left alone."""
        tensors = tracing.named_tensors(module)
        narrow = {name: self.sliced(name, tensors[name], counts) for name in self.layouts}
        with sized_for(module, narrow):
            return torch.func.functional_call(module, narrow | _no_statistics(module), images, tie_weights=False)

    def run_gated(self, module: nn.Module, gates: Sequence[Tensor], images: Tensor, *, learn: bool = True) -> Any:
        """Runs it at the full widths, with each channel times its gate. Gates of 0 and 1 give what slices give.

        There is one vector of gates for each of `summed`. Without `learn`, the weights get no gradients.
        """
        weights = {name: each if learn else each.detach() for name, each in module.named_parameters()}
        for (name, dim), gate in zip(self.summed.items(), gates):
            weights[name] = weights[name] * gate.view(-1, *[1] * (weights[name].ndim - dim - 1))
        return torch.func.functional_call(module, weights | _no_statistics(module), images, tie_weights=False)

    def positions(self, name: str, dim: int) -> tuple[np.ndarray, np.ndarray]:
        """For each index of a tensor's dimension: its width, and which of that width's channels it belongs to."""
        layout = self.layouts[name][dim]
        widths = np.concatenate([np.full(size, width) for width, size in layout])
        channels = [np.arange(size) * (0 if width == FIXED else self.full[width]) // size for width, size in layout]
        return widths, np.concatenate(channels)

    @torch.no_grad()
    def sort(self, module: nn.Module) -> None:
        """Puts the channels with the largest weights first. The outputs do not change."""
        tensors, parameters = tracing.named_tensors(module), dict(module.named_parameters())
        scores = [np.zeros(width.channels // width.block) for width in self.widths]
        for name, dim, width, part in self._parts(tensors):
            if name in parameters and not name.endswith("bias") and part.any():
                sums = part.abs().movedim(dim, 0).reshape(len(scores[width]), -1).sum(1)
                scores[width] += (sums / sums.mean()).cpu().numpy()
        for _, dim, width, part in self._parts(tensors):
            blocks = part.unflatten(dim, (len(scores[width]), -1))
            order = torch.from_numpy(np.argsort(-scores[width], kind="stable")).to(part.device)
            blocks.copy_(blocks.index_select(dim, order))

    def _parts(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, int, int, Tensor]]:
        """A view of each stretch that can be narrowed, after its tensor's name, its dimension and its width."""
        for name, layouts in self.layouts.items():
            for dim, layout in layouts.items():
                for part, (width, _) in zip(tensors[name].split([size for _, size in layout], dim), layout):
                    if width != FIXED:
                        yield name, dim, width, part

    def _shares(self, layout: Layout) -> np.ndarray:
        """How much of a dimension belongs to each width. The last entry is the rest."""
        sizes = np.zeros(len(self.widths) + 1)
        for width, size in layout or [(FIXED, 1)]:
            sizes[width] += size
        return sizes / sizes.sum()

    @torch.no_grad()
    def _prove(self, model: Model) -> None:
        """A trace cannot see a size that a layer's Python code holds on to. So cut a copy, and compare."""
        trial = replace(model, module=copy.deepcopy(model.module).cpu().eval())
        for parameter in trial.module.parameters():
            if parameter.ndim == 1:  # a block whose last BatchNorm starts at 0 would hide its faults
                parameter.masked_fill_(parameter == 0, 0.1)
        counts, images = self.rounded(0.5), _examples(model)
        narrow = self.narrowed(trial, counts)
        with tracing.running_layers(narrow.module) as layers, torch.random.fork_rng([]):
            try:
                got = narrow.module(images)
                copy.deepcopy(narrow.module).train()(images)
            except Exception as error:  # the model's own code
                raise ConfigError(
                    f"{model.name} cannot be narrowed: with fewer channels its layer {layers[-1]} fails "
                    f"({first_line(error)})."
                ) from error
        _prove_folding(narrow)
        positions = [self.positions(name, dim) for name, dim in self.summed.items()]
        gates = [torch.from_numpy((widths == FIXED) | (channels < counts[widths])) for widths, channels in positions]
        expected = self.run_gated(trial.module, gates, images)
        same_cost = math.isclose(macs.count(narrow), self.macs(counts), rel_tol=1e-6)
        if not (same_cost and (got - expected).abs().max() <= 1e-3 * expected.abs().max()):
            raise ConfigError(
                f"{model.name} cannot be narrowed: cutting channels from {self.widths[0].layer} and the layers after "
                "it changes what the remaining ones compute."
            )


def _prove_folding(narrow: Model) -> None:
    """`export` folds each block's branches, and the code for that may hold on to a size too."""
    for name, layer in narrow.module.named_modules():
        if any(hasattr(layer, method) for method in ("fuse", "reparameterize", "switch_to_deploy")):
            try:
                reparameterize_model(nn.Sequential(layer))
            except Exception as error:  # the model's own code
                raise ConfigError(
                    f"{narrow.name} cannot be narrowed: with fewer channels its layer {name} cannot be folded for "
                    f"export ({first_line(error)})."
                ) from error


@contextlib.contextmanager
def sized_for(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Within, the layers have the sizes that go with these tensors."""
    with contextlib.ExitStack() as undo:
        for name, tensor in tensors.items():
            owner, _, leaf = name.rpartition(".")
            layer = module.get_submodule(owner)
            for attribute, size in pruned.sizes_of(layer, leaf, tensor).items():
                undo.callback(setattr, layer, attribute, getattr(layer, attribute))
                setattr(layer, attribute, size)
        yield


def _no_statistics(module: nn.Module) -> dict[str, Any]:
    """Stand-ins with which a BatchNorm in training mode keeps no record of a pass."""
    return {
        f"{name}.{buffer}": None
        for name, layer in module.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
        for buffer in ("running_mean", "running_var", "num_batches_tracked")
    }


def _unit(channels: int, block: int) -> int:
    unit = MULTIPLE
    while unit > 1 and channels < FEWEST_CHOICES * unit:
        unit //= 2
    return math.lcm(unit, block)


def _examples(model: Model) -> Tensor:
    return model.front()(model.examples()[-EXAMPLES:])
