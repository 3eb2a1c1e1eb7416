"""Settings that stay as they are when the defaults improve, for the benchmarks that compare one method with another.

They are ImageNet's recipe, logits alone, an absolute learning rate, no floor, and no images held out.
"""

from functools import partial

import logitcache

_RUN = {
    "augment": "strong", "pretrained": False, "fit_head": False, "val_fraction": 0, "extra_objectives": {},
    "relative_lr": None, "clip_grad": None, "freeze_bn": False,
}  # fmt: skip
KEYS = {"save": {"augment": "strong", "embeddings": None}, "train": _RUN, "distill": _RUN | {"label_weight": 0}}
SaveConfig = partial(logitcache.SaveConfig, **KEYS["save"])
TrainConfig = partial(logitcache.TrainConfig, **KEYS["train"])
DistillConfig = partial(logitcache.DistillConfig, **KEYS["distill"])
