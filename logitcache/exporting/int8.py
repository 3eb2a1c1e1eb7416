"""Rewrites a network's graph so that its layers run in int8. All three formats are made from this one graph.

Weights are symmetric, with a step for each output channel. A layer's input and output have one step each, and a zero
point. What lies between layers is left in float, for the runtime to fuse where it can.
"""

import copy
import itertools
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # defines the operators that the converters know
from torch import Tensor, fx, nn

from logitcache.models import int8_layers
from logitcache.models.int8_layers import LEVELS, Layer, Range, Ranges

aten = torch.ops.aten
quantized = torch.ops.quantized_decomposed
# These only move values, and a runtime keeps them in int8 only if both of their sides have the same range.
MOVES = (aten.max_pool2d.default, aten.pad.default)
ACCUMULATOR = 2**30  # a runtime adds the bias as an int32, in units of the input's step times the weight's
MAX_RESCALE = 250  # XNNPACK refuses a layer in which one such unit is 256 of the output's steps or more


class Int8Graph:
    def __init__(self, network: nn.Module, example: Tensor) -> None:
        """`example` is a batch of two or more."""
        self._network = network
        self._graph = int8_layers.trace(network, example)
        self._layers = int8_layers.find(self._graph.graph, network)
        self.names = list(dict.fromkeys(layer.name for layer in self._layers))
        nodes = {node for layer in self._layers for node in _constants(layer)}
        values = _Watch(self._graph, nodes, lambda value: value).on(example)
        self._weights = [_folded(layer, values) for layer in self._layers]

    def calibrate(self, batches: Iterable[Tensor]) -> Ranges:
        """Returns the mean of each batch's lowest and highest values, so that one odd image does not set a range."""
        nodes = {node for layer in self._layers for node in (layer.input, layer.output)}
        watch = _Watch(self._graph, nodes, lambda value: torch.stack(value.aminmax()))
        seen = [watch.on(batch) for batch in batches]
        calls = defaultdict(list)
        for layer in self._layers:
            sides = [torch.stack([each[node] for each in seen]).mean(0) for node in (layer.input, layer.output)]
            calls[layer.name].append(torch.stack(sides))
        ranges: Ranges = {}
        for name, each in calls.items():
            lows, highs = torch.stack(each)[..., 0].amin(0).tolist(), torch.stack(each)[..., 1].amax(0).tolist()
            ranges[name] = (lows[0], highs[0]), (lows[1], highs[1])
        return ranges

    def module(self, ranges: Ranges, activations: torch.dtype = torch.int8, rounds_weights: bool = True) -> nn.Module:
        """Returns a network in which the layers named in `ranges` are int8.

        Without `rounds_weights` the weights stay float, and the graph says how to round them.
        """
        graph, constants = self._rewritten(ranges, activations, rounds_weights)
        return fx.GraphModule(constants, graph).eval()

    def simulation(self, ranges: Ranges) -> Callable[[Tensor], Tensor]:
        """Computes what that network does. It is made in a fraction of the time."""
        graph, constants = self._rewritten(ranges, torch.int8, True)
        values = {node: constants[str(node.target)] for node in graph.find_nodes(op="get_attr")}
        return lambda inputs: fx.Interpreter(self._graph, graph=graph).run(inputs, initial_env=dict(values))

    def _rewritten(
        self, ranges: Ranges, activations: torch.dtype, rounds_weights: bool
    ) -> tuple[fx.Graph, dict[str, Any]]:
        """A new graph, and the constants that it names."""
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11's, about its own code
            graph = copy.deepcopy(self._graph.graph)
        names = [str(node.target) for node in graph.find_nodes(op="get_attr")]
        constants = {name: operator.attrgetter(name)(self._graph) for name in names}
        found = int8_layers.find(graph, self._network)
        chosen = [(layer, weight) for layer, (weight, _) in zip(found, self._weights) if layer.name in ranges]
        sites = _sites(chosen, ranges)
        sides = [(sites.get(layer.input), sites.get(layer.output)) for layer in found]
        for node, bounds in sites.items():
            _round_after(node, bounds, activations)
        for number, (layer, (weight, bias), (given, made)) in enumerate(zip(found, self._weights, sides)):
            if layer.name in ranges:
                assert given and made
                steps = _weight_steps(weight, layer.levels, bias, _step(given), _step(made))
                _set_weights(constants, layer, f"layer{number}", weight, bias, steps, rounds_weights)
            else:
                _keep_in_float(layer.node)
        _keep_in_float(graph.output_node())
        graph.eliminate_dead_code()  # which leaves out the float weights
        return graph, constants


class _Watch(fx.Interpreter):
    """Runs a graph, and keeps something of some nodes' values before a later node can change them in place."""

    def __init__(self, graph: fx.GraphModule, nodes: set[fx.Node], keep: Any) -> None:
        super().__init__(graph)
        self._nodes = nodes
        self._keep = keep

    @torch.no_grad()
    def on(self, inputs: Tensor) -> dict[fx.Node, Tensor]:
        self._kept: dict[fx.Node, Tensor] = {}
        self.run(inputs)
        return self._kept

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node in self._nodes:
            self._kept[node] = self._keep(value)
        return value


def _constants(layer: Layer) -> list[fx.Node]:
    """Its weights and statistics. Some layers compute theirs, so they are taken from a run of the graph."""
    return layer.node.all_input_nodes[1:] + (layer.norm.all_input_nodes[1:] if layer.norm else [])


@torch.no_grad()
def _folded(layer: Layer, values: dict[Any, Tensor]) -> tuple[Tensor, Tensor]:
    weight, bias = (values.get(argument) for argument in (*layer.node.args, None)[1:3])
    assert weight is not None
    if layer.norm:
        scale, shift, mean, variance = (values.get(argument) for argument in layer.norm.args[1:5])
        weight, bias = nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, layer.norm.args[7], scale, shift)  # type: ignore[arg-type]
    return weight.detach().contiguous(), weight.new_zeros(len(weight)) if bias is None else bias.detach()


def _sites(chosen: list[tuple[Layer, Tensor]], ranges: Ranges) -> dict[fx.Node, Range]:
    """Returns the range of each tensor that is rounded. One layer's output sets the range for all that read it.

    `chosen` has the layers with their weights, in the order in which they run.
    """
    sites: dict[fx.Node, Range] = {}
    for layer, weight in chosen:
        given, (low, high) = ranges[layer.name]
        path = [layer.input]
        while path[-1] not in sites and path[-1].target in MOVES:
            path.append(path[-1].all_input_nodes[0])
        if path[-1] in sites:
            sites |= dict.fromkeys(path, sites[path[-1]])
        else:
            sites[layer.input] = given
        finest = _step(sites[layer.input]) * float(int8_layers.weight_steps(weight, layer.levels).max()) / MAX_RESCALE
        sites[layer.output] = (low, high) if _step((low, high)) >= finest else (low, min(low, 0) + 255 * finest)
    return sites


def _step(bounds: Range) -> float:
    """Zero is always within the range. A tensor that was never anything else may have any step."""
    return (max(bounds[1], 0) - min(bounds[0], 0) or 1) / 255


def _round_after(node: fx.Node, bounds: Range, dtype: torch.dtype) -> None:
    """Each reader gets its own dequantising node, which the runtime can then fuse into it."""
    graph, step, limits = node.graph, _step(bounds), torch.iinfo(dtype)
    arguments = step, limits.min + round(-min(bounds[0], 0) / step), limits.min, limits.max, dtype
    readers = list(node.users)
    with graph.inserting_after(node):
        rounded = graph.call_function(quantized.quantize_per_tensor.default, (node, *arguments))
    for reader in readers:
        with graph.inserting_before(reader):
            restored = graph.call_function(quantized.dequantize_per_tensor.default, (rounded, *arguments))
        reader.replace_input_with(node, restored)


def _keep_in_float(reader: fx.Node) -> None:
    """Puts an operation that changes next to nothing before a node that must stay float among int8 ones.

    Otherwise ONNX Runtime and LiteRT would round a float layer's weights, and LiteRT would return the outputs as
    integers. They see through a clamp or a product, but not through a leaky ReLU with a slope just below 1.
    """
    given = reader.all_input_nodes[0]
    with reader.graph.inserting_before(reader):
        reader.replace_input_with(given, reader.graph.call_function(aten.leaky_relu.default, (given, 1 - 1e-6)))


def _weight_steps(weight: Tensor, levels: int, bias: Tensor, input_step: float, output_step: float) -> Tensor:
    """A channel whose weights are next to nothing gets a coarser step, or the runtime's integers would overflow."""
    smallest = bias.abs().clamp(min=output_step) / input_step / ACCUMULATOR
    return int8_layers.weight_steps(weight, levels).flatten().maximum(smallest)


def _set_weights(
    constants: dict[str, Any], layer: Layer, name: str, weight: Tensor, bias: Tensor, steps: Tensor, rounds: bool
) -> None:
    graph, numbers = layer.node.graph, itertools.count()

    def constant(tensor: Tensor) -> fx.Node:
        constants[key := f"{name}_{next(numbers)}"] = tensor
        return graph.get_attr(key)

    zeros, limits = torch.zeros(len(steps), dtype=torch.int8), (0, -LEVELS, LEVELS, torch.int8)
    with graph.inserting_before(layer.node):
        arguments = constant(steps), constant(zeros), *limits
        if rounds:
            rounded = constant(quantized.quantize_per_channel(weight, steps, zeros, *limits))
        else:
            rounded = graph.call_function(quantized.quantize_per_channel.default, (constant(weight), *arguments))
        restored = graph.call_function(quantized.dequantize_per_channel.default, (rounded, *arguments))
        layer.node.args = (layer.node.args[0], restored, constant(bias), *layer.node.args[3:])
    if layer.norm:
        layer.norm.replace_all_uses_with(layer.node)
        graph.erase_node(layer.norm)
