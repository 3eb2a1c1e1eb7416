"""What decides a model's outputs and does not show in the shapes of its weights."""

import argparse

import pytest
import timm
import torch
from support import make_images
from torch import nn

import logitcache
from logitcache import ConfigError
from logitcache.models import loading

pytestmark = pytest.mark.usefixtures("empty")


def network(name="test_resnet", **arguments):
    return timm.create_model(name, num_classes=3, **arguments).eval()


def wrapped(module, **beside):
    return {f"backbone.{key}": tensor for key, tensor in module.state_dict().items()} | beside


def loaded(content, architecture="test_resnet", arguments=None):
    torch.save(content, "w.pth")
    return loading.load(f"{architecture}@w.pth", arguments)


def agree(first, second):
    images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    return torch.equal(first.eval()(images), second.eval()(images))


def timm_checkpoint(module, **settings):
    arguments = argparse.Namespace(**{"model": "test_resnet", "gp": None, "model_kwargs": {}} | settings)
    optimizer = torch.optim.SGD(module.parameters())
    timm.utils.CheckpointSaver(module, optimizer, arguments, checkpoint_dir=".").save_checkpoint(0, 1.0)
    return "last.pth.tar"


def test_the_settings_of_timms_training_script():
    module = network(global_pool="max", act_layer="gelu")
    stated = {"act_layer": "gelu", "checkpoint_path": "elsewhere.pth"}
    file = timm_checkpoint(module, gp="max", model_kwargs=stated, crop_pct=0.7, interpolation="bilinear")
    model = loading.load(f"test_resnet@{file}")
    assert agree(model.module, module)
    assert (model.crop_pct, model.interpolation) == (0.7, "bilinear")
    assert not agree(loading.load(f"test_resnet@{file}", {"global_pool": "avg"}).module, module)


def test_the_crop_of_torchvisions_training_script():
    arguments = argparse.Namespace(val_crop_size=160, val_resize_size=200)
    assert loaded({"model": network().state_dict(), "args": arguments}).crop_pct == 0.8


def test_a_stated_tag_is_followed_and_another_architecture_gets_a_warning(capsys):
    state = network("resnet18").state_dict()
    tagged = loaded({"state_dict": state, "hparams": {"model_name": "resnet18.tv_in1k"}}, "resnet18")
    assert tagged.module.pretrained_cfg["tag"] == "tv_in1k"
    assert "warning" not in capsys.readouterr().err
    loaded({"state_dict": state, "arch": "resnet18d"}, "resnet18")
    assert "warning: w.pth names the architecture resnet18d" in capsys.readouterr().err


def test_the_weights_file_of_a_timm_folder_has_the_folders_config():
    module = network()
    module.pretrained_cfg = module.pretrained_cfg | {"mean": (0.1, 0.2, 0.3)}
    timm.models.save_for_hf(module, "folder", {"label_names": ["c", "a", "b"]}, safe_serialization=True)
    model = loading.load("test_resnet@folder/model.safetensors")
    assert (model.mean, model.classes) == ((0.1, 0.2, 0.3), ["c", "a", "b"])


def test_a_timm_model_that_transformers_saved():
    transformers = pytest.importorskip("transformers")
    config = transformers.TimmWrapperConfig(
        architecture="test_resnet", id2label=dict(enumerate("cab")), pretrained_cfg=network().pretrained_cfg
    )
    wrapper = transformers.TimmWrapperForImageClassification(config)
    wrapper.save_pretrained("folder")
    model = loading.load("folder")
    assert agree(model.module, wrapper.timm_model)
    assert model.classes == ["c", "a", "b"]


def test_an_average_of_nothing_is_not_used():
    module = network()
    average = torch.optim.swa_utils.AveragedModel(network())
    assert agree(loaded({"model": module.state_dict(), "model_ema": average.state_dict()}).module, module)
    average.update_parameters(network())
    assert agree(loaded({"model": module.state_dict(), "model_ema": average.state_dict()}).module, average)


@pytest.mark.parametrize("names", [("0.mu", "0.sigma"), ("norm.means", "norm.sds")])
def test_other_words_for_the_mean_and_std(names):
    model = loaded(wrapped(network()) | dict(zip(names, [torch.full((3, 1, 1), 0.2), torch.full((3, 1, 1), 0.1)])))
    assert (model.mean, model.std) == ((0.2,) * 3, (0.1,) * 3)


def test_small_layers_beside_the_network(capsys):
    module = network()
    with pytest.raises(ConfigError, match=r"pool\.p.*test_resnet#backbone@"):
        loaded(wrapped(module, **{"pool.p": torch.tensor([3.0])}))
    assert agree(loading.load("test_resnet#backbone@w.pth").module, module)
    capsys.readouterr()
    loaded(wrapped(module, **{"criterion.weight": torch.ones(3)}))
    assert "warning" not in capsys.readouterr().err
    loaded(wrapped(module, temperature=torch.tensor([2.0])))
    assert "warning: w.pth has temperature beside" in capsys.readouterr().err


def test_a_pickled_module_that_ends_in_a_sigmoid_is_multi_label():
    module = network()
    assert not loaded(module).output.multi_label
    module.fc = nn.Sequential(module.fc, nn.Sigmoid())
    assert loaded(module).output.multi_label


class Inception(nn.Sequential):
    def __init__(self, transform_input=False):
        super().__init__(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
        self.transform_input = transform_input


@pytest.mark.parametrize(
    ("stated", "settings"),
    [
        ({"img_size": 32, "args": {"input_size": [3, 48, 48]}}, {"img_size": 48}),
        (
            {"mean": [0.5] * 3, "std": [0.5] * 3, "args": {"mean": [0.4] * 3, "std": [0.2] * 3}},
            {"teacher_mean": (0.5,) * 3, "teacher_std": (0.5,) * 3},
        ),
        (None, {"teacher_kwargs": {"transform_input": False}}),
    ],
)
def test_an_input_that_the_file_leaves_open_stops_until_it_is_given(stated, settings):
    make_images("data", 3)
    torch.save({"state_dict": (network() if stated else Inception()).state_dict(), **(stated or {})}, "w.pth")
    model = "test_resnet@w.pth" if stated else f"py:{__name__}:Inception@w.pth"
    with pytest.raises(ConfigError, match="factory"):
        logitcache.predict(logitcache.PredictConfig(model=model, data="data"))
    saving = {"teacher": model, "unlabelled": "data", "epochs": 1, "workers": 0}
    with pytest.raises(ConfigError, match=f"Set {next(iter(settings))}"):
        logitcache.save(logitcache.SaveConfig(**saving))
    logitcache.save(logitcache.SaveConfig(**saving, **settings))
    logitcache.save(logitcache.SaveConfig(**saving))
