"""Embeddings in a cache, and headless models."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import timm
import torch
from support import STUDENT, TINY, cli, flip_bit, kinds, views
from timm.models._hub import save_for_hf

import logitcache
from logitcache.models import hooks
from logitcache.models.model import Model
from logitcache.targets import Targets
from logitcache.targets.kind import TargetSpec, TeacherOutput

SAVE = ["save", "-c", "embeddings", "--data", "data", "--cache", "new", "--epochs", "2"]
DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--cache", "new", "--val", "val", "--output", "run"]


def behead(source, folder):
    model = timm.create_model(f"local-dir:{source}", pretrained=True)
    model.reset_classifier(0)
    model.pretrained_cfg = {k: v for k, v in model.pretrained_cfg.items() if k != "label_names"} | {"num_classes": 0}
    save_for_hf(model, folder, model_args=TINY, safe_serialization=True)


def timm_features(folder, images):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        return model.forward_head(model.forward_features((images / 255 - mean) / std), pre_logits=True)


def stored(cache, epoch=1):
    (batch,) = logitcache.Cache(cache).loader(epoch)
    order = batch.samples.argsort()
    return batch.images[order], batch.embeddings()[order]


@pytest.mark.parametrize(("form", "steps"), [("fp16", 1000), ("int8", 250)])
def test_embeddings_beside_the_logits_are_timms_own(project, form, steps):
    cli(*SAVE, "--teacher", "teacher", "--topk", "2", "--set", f"embeddings={form}")
    images, embeddings = stored("new")
    expected = timm_features("teacher", images)
    assert ((embeddings - expected).abs() <= expected.abs().amax(1, keepdim=True) / steps).all()
    np.testing.assert_array_equal(logitcache.Cache("new").records(1).embeddings, embeddings)
    torch.testing.assert_close(views("new", 1), views("cache", 1), atol=1e-3, rtol=0)
    assert 0 < cli("check", "--cache", "new", "--all").json["embedding_error"] < 2 / steps
    assert "embeddings" in cli("save", "-c", "embeddings", status=3).stderr


@pytest.mark.parametrize("form", ["fp16", "int8"])
@pytest.mark.parametrize("size", [0, 1e-12, 1e12])
def test_embeddings_of_any_size_survive(form, size):
    embeddings = size * torch.randn(5, 40)
    targets = Targets(TargetSpec(embeddings=form, embedding_size=embeddings.shape[1]))
    back = targets.decode(targets.encode(TeacherOutput(None, embeddings))).embeddings
    torch.testing.assert_close(back, embeddings, atol=size / 50, rtol=0)


@pytest.mark.slow
def test_a_headless_teacher_through_every_command(project):
    behead("teacher", "backbone")
    assert "-c embeddings" in cli("save", "--teacher", "backbone", "--data", "data", "--cache", "new", status=2).stderr
    planned = cli("plan", "-c", "embeddings", "--teacher", "backbone", "--data", "data", "--epochs", "2").json
    assert planned["embedding_size"] == 16 and 74 * 20 < planned["choices"][0]["bytes"] < 74 * 45
    assert "embeddings=fp16" in planned["command"] and "--topk 0" in planned["command"]
    assert cli(*SAVE, "--teacher", "backbone").json["new_records"] == 74
    assert cli(*SAVE, "--topk", "5", "--epochs", "3").json["new_records"] == 37
    cache = logitcache.Cache("new")
    assert (cache.topk, cache.embedding_size, cache.records(0).probs.shape) == (0, 16, (37, 0))
    assert torch.equal(cache.dataset(1, embeddings=True)[3][1], stored("new")[1][3])
    assert cli("check", "--cache", "new").json["embedding_error"] < 1e-3
    assert "different_teacher" in kinds("--cache", "new", "--teacher", "teacher")
    assert cli("inspect", "--cache", "new", "--html", "page.html").json["embeddings"] == "fp16"
    assert "Neighbours" in Path("page.html").read_text()
    assert "-c embeddings" in cli(*DISTILL, status=2).stderr

    trained = cli(*DISTILL, "-c", "embeddings").json
    assert timm.create_model("local-dir:run/model", pretrained=True)(torch.zeros(2, 3, 32, 32)).shape == (2, 16)
    scored = cli("eval", "--model", "run", "--data", "val", "--set", "reference=data").json
    assert scored["loss"] == pytest.approx(trained["loss"], abs=1e-4) and scored["top1"] == trained["top1"]
    assert (
        cli("train", "--model", "run", "--data", "data", "--epochs", "1").json["parameters"]
        == trained["parameters"] + 51
    )
    flip_bit(min(Path("new/shards").iterdir()))
    cli(*DISTILL, "-c", "embeddings", "--output", "other", status=3)


def test_a_head_can_be_left_out_or_be_missing_from_a_file(project):
    assert "-c embeddings" in cli("save", "--topk", "0", status=2).stderr
    cli(*SAVE, "--teacher", "teacher", "--topk", "0")
    images, embeddings = stored("new")
    torch.testing.assert_close(embeddings, timm_features("teacher", images), atol=5e-3, rtol=1e-3)
    assert logitcache.Cache("new").topk == 0 and cli("check", "--cache", "new").json["error"] is None
    with pytest.raises(logitcache.ConfigError, match="no logits"):
        logitcache.Cache("new").dataset()[0]
    assert "ignores temperature" in cli(*DISTILL, "-c", "contrastive", "--temperature", "3").stderr
    empty_head = ["--student", "py:torchvision.models:resnet18", "--cache", "new", "-c", "embeddings"]
    assert "has no outputs" in cli("distill", *empty_head, status=2).stderr
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), "bare.pth")
    assert cli("eval", "--model", "test_resnet@bare.pth", "--data", "val").json["neighbours"] == 12


@pytest.mark.slow
def test_a_headless_model_as_onnx(project):
    pytest.importorskip("onnxruntime")
    behead("teacher", "backbone")
    cli("export", "--model", "backbone", "--output", "backbone.onnx")
    losses = [cli("eval", "--model", model, "--data", "val").json["loss"] for model in ("backbone", "backbone.onnx")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    cli(*SAVE, "--teacher", "teacher", "--set", "backend=onnx")
    assert cli("check", "--cache", "new").json["embedding_error"] < 1e-3


@pytest.mark.parametrize("form", ["fp16", "int8"])
def test_check_notices_embeddings_of_other_pictures(project, monkeypatch, form):
    behead("teacher", "backbone")
    cli(*SAVE, "--teacher", "backbone", "--set", f"embeddings={form}")
    monkeypatch.setattr("cv2.flip", lambda view, code, out, flip=cv2.flip: flip(view, 1 - code, out))
    assert list(kinds("--cache", "new")) == ["different_targets"]


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit", "test_convnext", "deit_tiny_distilled_patch16_224"])
def test_features_are_timms_pre_logits(name):
    module = timm.create_model(
        name, num_classes=3, **({"img_size": 32, "depth": 1} if "vit" in name or "deit" in name else {})
    )
    model, images = Model(module.eval(), name, (32, 32), (0,) * 3, (1,) * 3), torch.randint(256, (2, 3, 32, 32))
    expected = module.forward_head(module.forward_features(images / 255), pre_logits=True)
    torch.testing.assert_close(hooks.with_features(model).try_on(images)[:, 3:], expected)
    torch.testing.assert_close(hooks.features_alone(model).try_on(images), expected)


def test_what_cannot_give_embeddings_is_refused(project):
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    settings = {"unlabelled": "val", "cache": "new", "epochs": 1, "embeddings": "fp16"}
    with pytest.raises(logitcache.ConfigError, match="headless=True"):
        logitcache.save(logitcache.SaveConfig(teacher=logitcache.Teacher(network, 8), **settings))
    assert "one --teacher" in cli(*SAVE, "--teacher", "teacher", "--teacher", "teacher", status=2).stderr
    assert "save -c embeddings" in cli(*DISTILL, "-c", "contrastive", "--cache", "cache", status=2).stderr
    logitcache.save(logitcache.SaveConfig(teacher=logitcache.Teacher(network, 8, headless=True), **settings))
    assert logitcache.Cache("new").embedding_size == 3


@pytest.mark.parametrize("kind", ["ViT", "Dinov2", "ViTMSN"])
def test_a_transformers_backbone_gives_its_class_token(project, kind):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    network = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**shape)).eval()
    network.save_pretrained("backbone")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("backbone")
    cli(*SAVE, "--teacher", "backbone")
    images, embeddings = stored("new")
    torch.testing.assert_close(embeddings, network(images / 127.5 - 1).last_hidden_state[:, 0], atol=3e-3, rtol=0)


def test_nearest_neighbours_equal_a_slow_vote(project):
    model = timm.create_model("local-dir:teacher", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def embedded(root):
        dataset = timm.data.ImageDataset(root, transform=transform)
        images, labels = zip(*(dataset[n] for n in range(len(dataset))))
        return list(
            zip(model.forward_head(model.forward_features(torch.stack(images)), pre_logits=True).detach(), labels)
        )

    def slow(scored, voters):
        losses = []
        for query, label in scored:
            cosines = sorted(
                (float(torch.cosine_similarity(query, key, 0)), n) for key, n in voters if key is not query
            )[-15:]
            votes = [
                1e-4 + sum(np.exp((c - cosines[-1][0]) / 0.07) for c, n in cosines if n == each) for each in range(3)
            ]
            losses.append(-np.log(votes[label] / sum(votes)))
        return pytest.approx(np.mean(losses), rel=1e-2, abs=1e-6)

    train, val, scoring = embedded("data"), embedded("val"), ["eval", "--model", "teacher", "--set", "neighbours=15"]
    assert cli(*scoring, "--data", "data").json["loss"] == slow(train, train)
    Path("split").mkdir()
    Path("data").rename("split/train"), Path("val").rename("split/val")
    assert cli(*scoring, "--data", "split").json["loss"] == slow(val, train)
