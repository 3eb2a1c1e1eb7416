"""Makes a classifier of a CLIP or SigLIP model, from the names of the classes alone."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from logitcache import console
from logitcache.cache.manifest import MAX_MANIFEST_BYTES, TeacherInfo
from logitcache.config.prompts import Prompts, refuse_negations
from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError, some
from logitcache.models.formats import hugging_face
from logitcache.models.heads import CosineHead, HeadedBackbone
from logitcache.models.model import Model
from logitcache.models.output_kinds import SOFTMAX, TRAINED_SOFTMAX, OutputKind
from logitcache.models.teachers.text_tower import TextTower

FAMILIES = ("clip", "siglip")  # transformers' model types; SigLIP2 at a fixed size is a "siglip"
# SigLIP's log-odds are those of one caption among tens of thousands, so a tag that is there gets under 1%. With this
# share of the model's own bias, the best threshold lies at 50% (docs/results.md). It changes no softmax.
TAG_BIAS = 0.63


class ZeroShot(HeadedBackbone):
    """`fingerprint` is that of both towers. With the prompts it identifies the head, whose rounding may vary."""

    only_ranks = False

    def __init__(self, backbone: nn.Module, head: CosineHead, prompts: Prompts, fingerprint: str) -> None:
        super().__init__(backbone, head)
        self.prompts = prompts
        self.fingerprint = fingerprint

    def identity(self) -> dict[str, Any]:
        """Its fields of a `TeacherInfo`."""
        rows = torch.cat([self.head.linear.weight, self.head.linear.bias[:, None]], 1).detach().cpu()
        return {"weights": self.fingerprint, "prompts": self.prompts, "head": rows.numpy().astype("<f4").tobytes()}

    def is_that_of(self, saved: TeacherInfo) -> bool:
        return saved.prompts == self.prompts and saved.weights == self.fingerprint

    @torch.no_grad()
    def restore_head(self, saved: TeacherInfo) -> None:
        layer = self.head.linear
        if len(saved.head) != 4 * layer.out_features * (layer.in_features + 1):
            raise ConfigError(f"The head that the cache holds does not fit {saved.name}.")
        rows = torch.from_numpy(np.frombuffer(saved.head, "<f4").astype(np.float32)).view(layer.out_features, -1)
        layer.weight.copy_(rows[:, :-1])
        layer.bias.copy_(rows[:, -1])


def reads_text(model: Model) -> bool:
    """Whether it is the bare image tower of a text-image model."""
    if not model.headless or not isinstance(model.module, hugging_face.Network):
        return False
    return hugging_face.from_pretrained("AutoConfig", model).model_type in FAMILIES


def require_thresholds(model: Model, kind: OutputKind) -> None:
    if kind.multi_label and isinstance(model.module, ZeroShot) and model.module.only_ranks:
        raise ConfigError(
            f"{model.name} only ranks the names, and has no threshold from which one is a tag. Use a SigLIP model, "
            "such as hf-hub:google/siglip2-base-patch16-224, or train a model on labelled tags."
        )


def ask_for_names(model: Model) -> str:
    return f"{model.name} is a text-image model. Tell it your classes with --class-names a,b,c or --class-names FILE."


def takes_no_names(name: str) -> ConfigError:
    return ConfigError(
        f"--class-names needs a CLIP or SigLIP model in transformers' format, such as "
        f"hf-hub:google/siglip2-base-patch16-224, and {name} is none. To rename a classifier's classes use "
        "--class-map; to give a backbone a head, use `logitcache train -c probe`."
    )


def classifier(tower: Model, prompts: Prompts | None, device: torch.device, saved: TeacherInfo | None = None) -> Model:
    """The model itself if there are no prompts. A head that was saved for this very teacher is not made again."""
    if prompts is None:
        return tower
    if not reads_text(tower):
        raise takes_no_names(tower.name)
    if len(set(map(canonical, prompts.names))) < len(prompts.names):
        raise ConfigError(f"Two of the class names ({some(prompts.names)}) are spellings of one name.")
    text, count = TextTower(tower, device), len(prompts.names)
    if 4 * count * text.width > MAX_MANIFEST_BYTES * 0.9:
        raise ConfigError(f"{count:,} class names are too many: a cache could not hold their head.")
    head = CosineHead(torch.zeros(count, text.width), torch.zeros(count), text.projection)
    module = ZeroShot(tower.module, head, prompts, text.fingerprint).eval()
    if saved and module.is_that_of(saved):
        module.restore_head(saved)
    else:
        refuse_negations(prompts)
        by_class = prompts.texts()
        console.say(f'{count:,} classes from their names: {some(prompts.names, 12)}; as in "{by_class[0][0]}"')
        units = text.embed([each for own in by_class for each in own]).split([len(own) for own in by_class])
        means = nn.functional.normalize(torch.stack([own.mean(0) for own in units]), dim=1)
        head.linear.weight.data.copy_(means * text.scale)
        head.linear.bias.data.fill_(TAG_BIAS * (text.bias or 0))
    module.only_ranks = text.bias is None
    return replace(
        tower, module=module, classes=prompts.names, output=TRAINED_SOFTMAX if module.only_ranks else SOFTMAX
    )
