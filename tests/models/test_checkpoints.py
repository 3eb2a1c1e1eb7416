"""Checkpoints as trainers, authors and home-made loops write them."""

import argparse
import collections
import copy
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from support import CLASSES, cli

import logitcache
from logitcache.models import loading, students, weights


def network(seed=0, classes=3):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=classes, zero_init_last=False).eval()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def loaded(content, spec="test_resnet", **options):
    torch.save(content, "w.pth", **options)
    return loading.load(f"{spec}@w.pth")


def assert_is(model, module):
    assert weights.fingerprint(model.module) == weights.fingerprint(module)


def without_head(state):
    return {key: value for key, value in state.items() if not key.startswith("fc.")}


def head(state):
    return {"weight": state["fc.weight"], "bias": state["fc.bias"]}


class Settings(dict):
    """Like yacs' and EasyDict's."""


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


OTHER = network(1).state_dict()
LAYOUTS = {
    "any key": lambda s: {"best": {"net": s}, "epoch": 3},
    "a list": lambda s: [s, 3],
    "any prefix": lambda s: under("net.", s) | {"criterion.weight": torch.ones(3)},
    "a prefix with no dot": lambda s: under("net_", s),
    "a loss's weights and no prefix": lambda s: s | {"criterion.weight": torch.ones(3)},
    "a compiled part": lambda s: {key.replace("layer1.", "layer1._orig_mod."): value for key, value in s.items()},
    "stored twice": lambda s: {"best": s, "last": copy.deepcopy(s)},
    "an average under a prefix": lambda s: under("model.", OTHER) | under("model_ema.module.", s),
    "mmengine's average": lambda s: {"meta": {}, "state_dict": s, "ema_state_dict": under("module.", OTHER)},
    "a run's own": lambda s: {"identity": {}, "serial": 1, "model": s, "aids": under("momentum.", OTHER)},
    "a head beside a backbone": lambda s: under("backbone.", without_head(s)) | under("head.fc.", head(s)),
    "a head after dropout": lambda s: without_head(s) | under("fc.1.", head(s)),
    "beside another network": lambda s: {"student": s, "teacher": timm.create_model("test_vit").state_dict()},
    "objects": lambda s: {"model": s, "best": np.float32(1), "cfg": Settings(a=Path("b")), "trap": Trap()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found(empty, layout):
    assert_is(loaded(LAYOUTS[layout](network().state_dict())), network())
    assert not Path("sprung").exists()


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.filterwarnings("ignore")
def test_a_pickled_module_is_read_as_its_weights(empty, options):
    content = {"model": network(), "trap": Trap(), "log": collections.defaultdict(list, a=[np.mean([1, 2])])}
    assert_is(loaded(content, **options), network())
    assert not Path("sprung").exists()


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused(empty):
    torch.jit.script(torch.nn.Linear(2, 2)).save("w.pt")
    with pytest.raises(logitcache.ConfigError, match="TorchScript"):
        loading.load("test_resnet@w.pt")


def test_several_models_are_named_and_one_can_be_chosen(project):
    state = under("student.net.", OTHER) | under("teacher.net.", network().state_dict())
    with pytest.raises(logitcache.ConfigError, match=r"student, teacher.*test_resnet#student@w\.pth"):
        loaded({"state_dict": state})
    with pytest.raises(logitcache.ConfigError, match=r"no model under 'tutor'.*student, teacher"):
        loading.load("test_resnet#tutor@w.pth")
    assert_is(loading.load("test_resnet#teacher@w.pth"), network())
    cli(
        "save",
        "--unlabelled",
        "val",
        "--cache",
        "new",
        "--epochs",
        1,
        "--img-size",
        32,
        "--teacher",
        "test_resnet#teacher@w.pth",
    )
    assert cli("check", "--cache", "new").json["ok"]


def test_layers_that_would_be_lost_are_refused(empty):
    state = network(classes=10).state_dict()
    with pytest.raises(logitcache.ConfigError, match=r"'classifier'.*test_resnet#backbone@"):
        loaded(under("backbone.", state) | under("classifier.", torch.nn.Linear(10, 3).state_dict()))
    assert_is(loading.load("test_resnet#backbone@w.pth"), network(classes=10))
    with pytest.raises(logitcache.ConfigError, match=r"unexpected: fc\.0"):
        loaded(without_head(state) | under("fc.0.", head(state)) | under("fc.2.", torch.nn.Linear(10, 3).state_dict()))
    with pytest.raises(logitcache.ConfigError, match=r"unexpected: layer4\.1"):
        loaded(under("net.", state | {"layer4.1.conv1.weight": torch.ones(1)}))


@pytest.mark.parametrize(
    "stated",
    [
        {"args": argparse.Namespace(mean=[0.2] * 3, std=[0.1] * 3)},
        {"mean": np.full(3, 0.2), "std": np.full(3, 0.1, np.float32)},
        {"config": Settings(DATA=Settings(IMG_MEAN=(51, 51, 51), IMG_STD=(25.5, 25.5, 25.5)))},
        {"hparams": {"mean": 0.2, "std": 0.1}, "metrics": {"mean": 0.9, "std": 0.01}},
        {"transform": torchvision.transforms.Compose([torchvision.transforms.Normalize([0.2] * 3, [0.1] * 3)])},
        {"normalize.mean": torch.full((1, 3, 1, 1), 0.2), "normalize.std": torch.full((1, 3, 1, 1), 0.1)},
    ],
)
def test_a_stated_mean_and_std(empty, stated):
    model = loaded({"model": network().state_dict(), **stated})
    assert (model.mean, model.std) == ((0.2,) * 3, (0.1,) * 3)


def test_two_stated_means_need_the_users_word(project):
    one, two = ({"mean": [mean] * 3, "std": [0.1] * 3} for mean in (0.2, 0.3))
    torch.save({"model": network().state_dict(), "train": one, "test": two}, "w.pth")
    save = ["save", "--unlabelled", "val", "--cache", "new", "--epochs", 0, "--teacher", "test_resnet@w.pth"]
    assert re.search(r"train\.mean, test\.mean.*teacher_mean", cli(*save, status=2).stderr)
    cli(*save, "--set", "teacher_mean=[0.3,0.3,0.3]", "--set", "teacher_std=[0.1,0.1,0.1]")


@pytest.mark.parametrize(
    "stated",
    [
        {"class_to_idx": {"a": 1, "b": 2, "c": 0}},
        {"config": {"id2label": {"1": "a", "0": "c", "2": "b"}}},
        {"classes": np.array(["c", "a", "b"])},
    ],
)
def test_stated_class_names(empty, stated):
    assert loaded({"model": network().state_dict(), **stated}).classes == ["c", "a", "b"]


def test_metadata_in_a_safetensors_file(empty):
    stated = {"mean": [0.2] * 3, "std": [0.1] * 3, "classes": CLASSES}
    save_file(network().state_dict(), "w.safetensors", {key: json.dumps(value) for key, value in stated.items()})
    model = loading.load("test_resnet@w.safetensors")
    assert (model.mean, model.classes) == ((0.2,) * 3, CLASSES)


@pytest.mark.parametrize("to_rgb", [True, False])
def test_mmpretrain(empty, to_rgb):
    module = network()
    state = under("backbone.", without_head(module.state_dict())) | under("head.fc.", head(module.state_dict()))
    config = (
        f"data_preprocessor = dict(mean=[51, 102, 153], std=[25.5, 51, 102], to_rgb={to_rgb})\n"
        "test_pipeline = [dict(type='LoadImageFromFile')]\n"
    )
    model = loaded({"state_dict": state, "meta": {"cfg": config, "dataset_meta": {"classes": tuple(CLASSES)}}})
    pixels = model.example() if to_rgb else model.example().flip(1)
    inputs = (pixels - torch.tensor([51, 102, 153]).view(3, 1, 1)) / torch.tensor([25.5, 51, 102]).view(3, 1, 1)
    torch.testing.assert_close(model.try_on(model.example()), module(inputs), atol=1e-5, rtol=1e-4)
    assert model.classes == CLASSES


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_that_lightning_wrote(empty):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self, mean, std, class_names, folder):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()
            self.criterion = torch.nn.CrossEntropyLoss(torch.ones(3))

        def training_step(self, batch):
            return self.criterion(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Classifier((0.2,) * 3, (0.1,) * 3, CLASSES, Path("data"))
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(module, torch.utils.data.DataLoader([(torch.randn(3, 32, 32), 0)] * 2, 2))
    model = loading.load(f"test_resnet@{trainer.checkpoint_callback.best_model_path}")
    assert_is(model, module.net)
    assert (model.mean, model.std, model.classes) == ((0.2,) * 3, (0.1,) * 3, CLASSES)


SWIN = "swin_tiny_patch4_window7_224"
SMALL_SWIN = {"embed_dim": 12, "depths": (2, 1, 1, 1)}


def test_the_authors_key_names_are_converted_but_their_tables_are_not_resampled(empty):
    def original(key):
        key = re.sub(r"layers\.(\d)\.downsample", lambda match: f"layers.{int(match[1]) - 1}.downsample", key)
        return key.replace("head.fc.", "head.")

    module = timm.create_model(SWIN, num_classes=3, **SMALL_SWIN)
    state = {original(key): value for key, value in module.state_dict().items()}
    torch.save({"model": state | {"layers.0.blocks.1.attn_mask": torch.zeros(2)}}, "w.pth")
    assert_is(loading.load(f"{SWIN}@w.pth", SMALL_SWIN), module)
    with pytest.raises(logitcache.ConfigError, match="of another shape"):
        loading.load(f"{SWIN}@w.pth", SMALL_SWIN | {"window_size": 4})


@pytest.mark.parametrize(("name", "side"), [(SWIN, 448), ("swinv2_tiny_window8_256", 320)])
def test_a_resized_swin_keeps_its_windows(empty, name, side):
    module = timm.create_model(name, num_classes=3, **SMALL_SWIN)
    torch.save(module.state_dict(), "w.pth")
    expected = timm.create_model(name, num_classes=3, img_size=side, **SMALL_SWIN).eval()
    expected.load_state_dict(module.state_dict())
    config = logitcache.TrainConfig(model="m", data=".", img_size=side, model_kwargs=SMALL_SWIN)
    images = torch.randn(1, 3, side, side)
    with torch.no_grad():
        for model in (
            loading.resized(loading.load(module), (side, side)),
            students.build(f"{name}@w.pth", CLASSES, config, 80),
        ):
            torch.testing.assert_close(model.module.eval()(images), expected(images))
    assert module.patch_embed.img_size[0] != side


TORCHVISION = "py:torchvision.models:shufflenet_v2_x0_5"


def test_a_fine_tuned_torchvision_model(empty):
    module = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    assert_is(loaded({"net": module.state_dict(), "classes": ["red", "cyan", "blue"]}, TORCHVISION), module)
    config = logitcache.TrainConfig(model="m", data=".", img_size=32)
    student = students.build(f"{TORCHVISION}@w.pth", ["blue", "red"], config, 80).module
    assert torch.equal(student.fc.weight, module.fc.weight[[2, 0]])
    assert torch.equal(student.conv1[0].weight, module.conv1[0].weight)


def test_a_torchvision_student_is_scored_again_from_its_folder_and_its_checkpoint(project):
    result = cli(
        "distill", "--student", TORCHVISION, "--val", "val", "--epochs", 1, "--output", "run", "--img-size", 32
    )
    scored = cli("eval", "--model", f"{TORCHVISION}@run/model", "--data", "val")
    assert scored.json["loss"] == pytest.approx(result.json["loss"], rel=1e-4)
    checkpoint = max(Path("run/checkpoints").iterdir())
    assert_is(loading.load(f"{TORCHVISION}@{checkpoint}"), loading.load(f"{TORCHVISION}@run/model").module)
