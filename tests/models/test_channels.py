"""Coupled channels are found from a trace, and cutting them equals switching them off."""

import numpy as np
import pytest
import timm
import torch
from torch import nn

from logitcache.errors import ConfigError
from logitcache.models import loading, macs
from logitcache.models.formats import timm_models
from logitcache.models.model import Model
from logitcache.models.narrowing.channels import Channels


def built(name, **arguments):
    torch.manual_seed(0)
    model = timm_models.as_model(timm.create_model(name, num_classes=5, **arguments), name, arguments)
    model.size = (32, 32)
    with torch.no_grad():
        for parameter in model.module.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def own(module):
    return Model(module, "Net", (16, 16), (0.5,) * 3, (0.5,) * 3)


SMALL = {"channels": [32, 32, 64, 64], "layers": [1, 1, 1, 1]}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnetblur18", SMALL),
        ("seresnext26t_32x4d", {**SMALL, "cardinality": 8, "base_width": 8}),
        ("test_efficientnet", {"pad_type": "same", "global_pool": "catavgmax"}),
        ("mobilenetv3_small_050", {}),
        ("densenet121", {"block_config": (2, 2), "growth_rate": 16}),
        ("test_convnext", {}),
    ],
)
def test_cutting_equals_zeroing_the_weights_that_read_the_channels(name, arguments):
    model, images = built(name, **arguments), torch.randn(2, 3, 32, 32)
    before = model.module.eval()(images)
    channels = Channels(model)
    channels.sort(model.module)
    torch.testing.assert_close(model.module(images), before, atol=1e-4, rtol=1e-4)

    counts = np.random.default_rng(0).integers(1, channels.full // channels.units + 1) * channels.units
    narrow = channels.narrowed(model, counts)
    assert macs.count(narrow) == round(channels.macs(counts)) < 0.9 * macs.count(model)
    assert (channels.counts_in(narrow.module.state_dict()) == counts).all()
    rebuilt = loading.create(name, {**narrow.arguments, "num_classes": 5}).eval()
    rebuilt.load_state_dict(narrow.module.state_dict())
    sliced = channels.run_sliced(model.module, counts, images)
    with torch.no_grad():
        for key, dim in channels.summed.items():
            for index, (width, channel) in enumerate(zip(*channels.positions(key, dim))):
                if width >= 0 and channel >= counts[width]:
                    model.module.get_parameter(key).select(dim, index).zero_()
    torch.testing.assert_close(rebuilt(images), model.module(images), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sliced, model.module(images), atol=1e-4, rtol=1e-4)


def test_residual_depthwise_and_squeeze_excite_layers_share_their_widths():
    channels = Channels(built("mobilenetv3_small_050"))

    def width(name, dim=0):
        (segment,) = channels.layouts[f"blocks.3.{name}.weight"][dim]
        return segment.width

    assert width("0.conv_pwl") == width("1.conv_pwl") == width("1.conv_pw", 1)
    inner = ["1.conv_pw", "1.bn1", "1.conv_dw", "1.bn2", "1.se.conv_expand"]
    assert {*map(width, inner), width("1.se.conv_reduce", 1), width("1.conv_pwl", 1)} == {width("1.conv_pw")}
    assert len({width("0.conv_pw"), width("1.conv_pw"), width("1.se.conv_reduce"), width("1.conv_pwl")}) == 4
    assert 0 not in channels.layouts["classifier.weight"] and 1 not in channels.layouts["conv_stem.weight"]


def test_a_dilated_resnet_has_no_obstacle():
    assert Channels(built("resnet10t", **SMALL, output_stride=16)).obstacles == []


def test_sorting_puts_the_channels_that_matter_first():
    layers = nn.Conv2d(3, 16, 1, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)
    model, images = own(nn.Sequential(*layers)), torch.randn(2, 3, 16, 16)
    with torch.no_grad():
        layers[0].weight[::2] = layers[-1].weight[:, ::2] = 0
    channels, before = Channels(model), model.module(images)
    channels.sort(model.module)
    torch.testing.assert_close(channels.narrowed(model, np.array([8])).module(images), before)


class Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def around(function, *more):
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 2)
    return own(nn.Sequential(nn.Conv2d(3, 16, 3), Middle(function), *more, *head))


def test_channels_that_a_layer_mixes_stay_whole_and_the_layer_is_named():
    channels = Channels(around(lambda x: x.flip(1), nn.Conv2d(16, 16, 1)))
    assert [width.layer for width in channels.widths] == ["2"] and channels.obstacles == ["1"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.softmax(1), "The channels of 1 stay whole"),
        (lambda x: x.view(-1, 16, 14, 14), r"its layer \d fails"),
        (lambda x: x * x.shape[1], "changes what the remaining ones compute"),
        (lambda x: x @ x, "its layer 1 multiplies activations"),
    ],
)
def test_what_cannot_be_narrowed_is_refused(function, words):
    with pytest.raises(ConfigError, match=words):
        Channels(around(function))


def test_what_could_not_be_exported_after_the_cut_is_refused():
    with pytest.raises(ConfigError, match=r"its layer stages\.\S+ cannot be folded for export"):
        Channels(built("mobileone_s1"))
