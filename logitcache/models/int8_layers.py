"""Finds the layers that can run in int8, in a network's traced graph."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from logitcache.errors import LogitcacheError, first_line

aten = torch.ops.aten
WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
LEVELS = 127  # of a weight, on either side of zero
# On x86 without VNNI, ONNX Runtime adds pairs of products in 16 bits. With weights up to this they cannot overflow.
PAIRED_LEVELS = 64

Range = tuple[float, float]
Ranges = dict[str, tuple[Range, Range]]  # by a layer's name: the values that its input and its output may take


@dataclass(frozen=True)
class Layer:
    """A convolution or a linear layer, with the BatchNorm and the ReLU that a runtime fuses into it."""

    name: str
    node: fx.Node
    norm: fx.Node | None
    clamp: fx.Node | None
    levels: int  # of its weights

    @property
    def input(self) -> fx.Node:
        return self.node.all_input_nodes[0]

    @property
    def output(self) -> fx.Node:
        return self.clamp or self.norm or self.node

    @property
    def bounds(self) -> Range:
        """What its activation lets through."""
        return (self.clamp and _bounds(self.clamp)) or (-torch.inf, torch.inf)


def trace(network: nn.Module, example: Tensor) -> fx.GraphModule:
    """Returns the network in eval mode as a graph of torch's operators. `example` is a batch of two or more."""
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(network.eval(), (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    except Exception as error:  # the model's own code and torch's tracer each have their own
        raise LogitcacheError(
            f"int8 needs the model as a graph, and torch cannot trace it: {first_line(error)}."
        ) from error
    graph = program.module(check_guards=False)
    for node in graph.graph.nodes:
        if node.target in (aten.dropout.default, aten.dropout_.default) and not node.args[2]:
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
    return fx.GraphModule(graph, graph.graph).eval()


def module_of(node: fx.Node) -> str:
    """Returns the name of the innermost module whose code made this node."""
    return list(node.meta["nn_module_stack"].values())[-1][0]


def find(graph: fx.Graph, network: nn.Module) -> list[Layer]:
    """Returns the layers in the order in which they run. One that runs twice is there twice."""
    weighted = {name for name, module in network.named_modules() if isinstance(module, WEIGHTED)}
    found = []
    for node in graph.nodes:
        operator = getattr(node.target, "overloadpacket", None)
        if operator not in (aten.conv1d, aten.conv2d, aten.conv3d, aten.linear) or module_of(node) not in weighted:
            continue
        norm = _only_user(node)
        by_channel = operator != aten.linear or node.meta["val"].ndim == 2
        if not (norm and norm.target == aten.batch_norm.default and not norm.args[5] and by_channel):
            norm = None
        clamp = _only_user(norm or node)
        own = network.get_submodule(module_of(node))
        is_depthwise = not isinstance(own, nn.Linear) and 1 < own.groups == own.in_channels == own.out_channels  # type: ignore[operator]
        levels = LEVELS if is_depthwise else PAIRED_LEVELS  # the depthwise kernels add in 32 bits
        found.append(Layer(module_of(node), node, norm, clamp if clamp and _bounds(clamp) else None, levels))
    return found


def weight_steps(weight: Tensor, levels: int) -> Tensor:
    """Returns the distance between int8 levels for each output channel, in a shape that divides `weight`.

    It grows with the channel's weights, so BatchNorm may be folded in before rounding or after, to the same effect.
    """
    largest = weight.detach().abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    return largest.clamp(min=1e-20) / levels


def _only_user(node: fx.Node) -> fx.Node | None:
    """Asking for a tensor's size is no use of its values."""
    users = [user for user in node.users if user.target != aten.sym_size.int]
    return users[0] if len(users) == 1 else None


def _bounds(node: fx.Node) -> Range | None:
    if node.target in (aten.relu.default, aten.relu_.default):
        return 0.0, torch.inf
    is_hardtanh = node.target in (aten.hardtanh.default, aten.hardtanh_.default)
    if node.target in (aten.relu6.default, aten.relu6_.default) or (is_hardtanh and node.args[1:] == (0, 6)):
        return 0.0, 6.0
    return None
