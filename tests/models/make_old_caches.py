"""Wrote the content of old_caches.tar.xz, in an empty folder, under logitcache 0.1.0 and with tests/ on the path."""

import argparse

import colour_models
import timm
import torch
import transformers

import logitcache

assert logitcache.__version__ == "0.1.0"
torch.manual_seed(0)
colour_models.make_folders("data", colour_models.NUMBERS, 1)


def save(name, teacher, **settings):
    settings = settings or {"unlabelled": "data"}
    logitcache.save(logitcache.SaveConfig(teacher=teacher, cache=f"caches/{name}", epochs=1, threads=1, **settings))


def save_vit(name, processor, **settings):
    shape = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    config = transformers.ViTConfig(
        **shape, image_size=8, patch_size=4, num_labels=3, initializer_range=0.3, **settings
    )
    transformers.ViTForImageClassification(config).save_pretrained(f"teachers/{name}")
    processor.save_pretrained(f"teachers/{name}")
    save(name, f"teachers/{name}")


square = {"height": 8, "width": 8}
save_vit("vit", transformers.ViTImageProcessor(size=square, image_mean=[0.4, 0.5, 0.6]))
save_vit("bgr", transformers.MobileViTImageProcessor(size={"shortest_edge": 8}, crop_size=square, do_normalize=False))
save_vit("scaled", transformers.EfficientNetImageProcessor(size=square))
save_vit("multi_label", transformers.ViTImageProcessor(size=square), problem_type="multi_label_classification")
save("softmax", "py:colour_models:with_softmax")
save("timm_order", "py:colour_models:teacher", data="data")
save("torchvision_order", "py:colour_models:in_torchvisions_order", data="data")

weights, others = (colour_models.network(colours).state_dict() for colours in (range(12), range(11, -1, -1)))
torch.save({"model": weights, "args": argparse.Namespace(mean=[0.2] * 3, std=[0.1] * 3)}, "teachers/stated_mean.pth")
torch.save({"model": weights, "teacher": others}, "teachers/two_models.pth")
for name in ("stated_mean", "two_models"):
    save(name, f"py:colour_models:network@teachers/{name}.pth", unlabelled="data", img_size=8)

shape = {"embed_dim": 4, "depths": [2], "num_heads": [1], "window_size": 2, "img_size": 16}
for name, architecture in (("swin", "swin_tiny_patch4_window7_224"), ("swinv2", "swinv2_tiny_window8_256")):
    swin = timm.create_model(architecture, num_classes=3, **shape)
    for parameter in swin.parameters():
        parameter.data.normal_(0, 0.5)
    torch.save(swin.state_dict(), f"teachers/{name}.pth")
    save(name, f"{architecture}@teachers/{name}.pth", unlabelled="data", img_size=32, teacher_kwargs=shape)
