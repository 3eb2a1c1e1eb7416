"""The CPU's faster forward pass gives torch's own outputs, gradients and running statistics."""

import copy
import itertools

import pytest
import timm
import torch
from timm.models._efficientnet_blocks import InvertedResidual
from torch import nn

from logitcache.models import hooks
from logitcache.models.model import Normalize
from logitcache.training.step import batch_norm, convolutions, cpu_forward


@pytest.fixture(autouse=True)
def small_maps_count_as_large(monkeypatch):
    monkeypatch.setattr(batch_norm, "LARGE_MAPS", 64)
    torch.manual_seed(0)


def maps(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def results(network, forward, inputs):
    """Of two passes and one backward pass, as with twins."""
    inputs = inputs.clone().requires_grad_()
    outputs = forward(inputs) + forward(inputs.flip(0) * 2)
    (outputs * torch.arange(outputs.numel()).view(outputs.shape).sin()).sum().backward()
    gradients = {name: each.grad for name, each in network.named_parameters() if each.requires_grad}
    return {"outputs": outputs.detach(), "inputs": inputs.grad, **gradients, **dict(network.named_buffers())}


def assert_same(network, inputs, tolerance=1e-4):
    """As close to torch's results in float64 as torch's in float32 are, or within the tolerance."""
    exact, plain = copy.deepcopy(network).double(), copy.deepcopy(network)
    network.to(memory_format=torch.channels_last)
    expected, rounded = results(exact, exact, inputs.double()), results(plain, plain, inputs.contiguous())
    got = results(network, lambda images: cpu_forward.forward(network, images), inputs)
    for name, value in expected.items():
        error, usual = ((each[name] - value).double().norm() for each in (got, rounded))
        assert error <= max(tolerance * value.double().norm(), 10 * usual), name


def unsettled(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.bias, layer.running_mean):
                values.data.normal_()
            layer.running_var.uniform_(0.5, 2)
    return network


def steps_of(outputs):
    nodes, found = [outputs.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) and node not in found:
            found.add(node)
            nodes += [following for following, _ in node.next_functions]
    return {node.name() for node in found}


@pytest.mark.parametrize(("size", "stride"), list(itertools.product((5, 7, 9), (1, 2))))
def test_wide_depthwise_weights_learn_the_same_from_maps_of_any_shape(size, stride):
    for height, width in [(1, 1), (2, 3), (4, 4), (5, 5), (6, 1), (7, 10), (10, 7), (12, 12)]:
        for channels in (3, 24):
            conv = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels, bias=channels == 3)
            assert_same(conv, maps(3, channels, height, width))


@pytest.mark.parametrize("side", [1, 3])
def test_pointwise_convolutions_learn_the_same(side):
    assert_same(nn.Sequential(nn.Conv2d(convolutions.MANY_CHANNELS, 70, 1), nn.ReLU(True)), maps(4, 64, side, side))


@pytest.mark.parametrize("act", [nn.ReLU, nn.Hardswish, nn.SiLU])
@pytest.mark.parametrize("mode", ["training", "frozen", "cumulative", "fixed weights"])
def test_a_block_learns_the_same(act, mode):
    block = unsettled(InvertedResidual(8, 8, 5, exp_ratio=3, act_layer=act)).train(mode != "frozen")
    for norm in (block.bn1, block.bn2, block.bn3):
        norm.momentum = None if mode == "cumulative" else 0.1
    block.conv_pw.requires_grad_(mode != "fixed weights")
    assert_same(block, maps(5, 8, 6, 7))


@pytest.mark.parametrize("count", [1, 3])
def test_channels_first_inputs_work_too(count):
    assert_same(unsettled(InvertedResidual(8, 8, 5, exp_ratio=3, act_layer=nn.SiLU)), torch.randn(count, 8, 8, 6))


def test_large_means_and_dead_channels_cost_no_precision():
    block = unsettled(InvertedResidual(8, 16, exp_ratio=3, act_layer=nn.SiLU))
    block.conv_pw.weight.data[:2] = 0
    inputs = maps(8, 8, 8, 8) + 100
    inputs[:, 1], inputs[:, 2] = 3, inputs[:, 3]
    assert_same(block, inputs)


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_efficientnet", "test_convnext", "test_byobnet"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_network_learns_the_same(name, frozen):
    network = timm.create_model(name, num_classes=5, act_layer="silu")  # smooth, so that rounding flips no gradient
    assert_same(network.train(not frozen), maps(4, 3, 64, 64), tolerance=1e-3)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="The faster operators are for x86.")
def test_it_is_used_except_with_autocast_or_checkpointing():
    network, images = timm.create_model("mobilenetv3_small_050"), maps(4, 3, 64, 64)
    ours = {f"_{name}Backward" for name in ("ByCovariance", "InLongRows", "WideDepthwise", "Product")}
    assert ours <= steps_of(cpu_forward.forward(network, images))
    with torch.autocast("cpu", torch.bfloat16):
        assert not ours & steps_of(cpu_forward.forward(network, images))
    network.set_grad_checkpointing()
    cpu_forward.forward(network, images).sum().backward()


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_convnext"])
def test_gradients_have_the_strides_that_ddp_expects(name):
    network = timm.create_model(name).to(memory_format=torch.channels_last)
    cpu_forward.forward(network, maps(2, 3, 64, 64)).sum().backward()
    assert not [name for name, each in network.named_parameters() if each.grad.stride() != each.stride()]


def test_hooks_see_what_they_would_have_seen():
    block, inputs = unsettled(InvertedResidual(8, 8, 5, exp_ratio=3, act_layer=nn.Hardswish)), maps(4, 8, 6, 6)
    for name, _ in block.named_modules():
        with hooks.watching(block, [name]) as expected:
            block(inputs)
        with hooks.watching(block, [name]) as got:
            cpu_forward.forward(block, inputs)
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_the_network_is_left_as_it_was_even_after_an_error():
    network = timm.create_model("test_efficientnet")
    network.conv_head.forward = own = network.conv_head.forward
    with pytest.raises(RuntimeError):
        cpu_forward.forward(network, maps(2, 5, 32, 32))
    assert [vars(layer)["forward"] for layer in network.modules() if "forward" in vars(layer)] == [own]


@pytest.mark.parametrize("channels", [1, 3])
def test_views_are_normalized_to_the_same_bits(channels):
    front = Normalize([0.4, 0.5, 0.6][:channels], [0.2, 0.3, 0.1][:channels])
    views = torch.randint(256, (2, 5, 21, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    got, expected = cpu_forward.normalized(front, views), front(views)
    assert torch.equal(got, expected) and got.stride() == expected.stride()
