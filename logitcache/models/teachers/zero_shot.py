"""Makes a classifier of a CLIP or SigLIP model, from the names of the classes alone."""

from dataclasses import replace
from importlib import resources
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.cache.manifest import MAX_MANIFEST_BYTES, TeacherInfo
from logitcache.config.prompts import Prompts, refuse_negations
from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError, some
from logitcache.models.classes import catch_all
from logitcache.models.formats import hugging_face
from logitcache.models.heads import CosineHead, HeadedBackbone
from logitcache.models.model import Model
from logitcache.models.output_kinds import SOFTMAX, TRAINED_SOFTMAX, OutputKind
from logitcache.models.teachers.text_tower import TextTower

FAMILIES = ("clip", "siglip")  # transformers' model types; SigLIP2 at a fixed size is a "siglip"
# SigLIP's log-odds are those of one caption among tens of thousands, so a tag that is there gets under 1%. With this
# share of the model's own bias, the best threshold lies at 50% (docs/results.md). It changes no softmax.
TAG_BIAS = 0.63
HANDICAP = 1.0  # of the everyday things' logits, since one of so many may win by luck
NEAR = 0.2  # a cosine between texts, once what all of them share is taken out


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

    def restore_head(self, saved: TeacherInfo) -> None:
        rows = stored_rows(saved, self.head.linear.in_features)
        if rows is None or len(rows[0]) < self.head.classes:
            raise ConfigError(f"The head that the cache holds does not fit {saved.name}.")
        self.head = self.head.with_rows(*rows).to(self.head.linear.weight.device)


def stored_rows(saved: TeacherInfo, width: int) -> tuple[Tensor, Tensor] | None:
    """The weights and biases of a cache's zero-shot head. None unless they can be this wide."""
    if len(saved.head) % (4 * (width + 1)):
        return None
    rows = torch.from_numpy(np.frombuffer(saved.head, "<f4").astype(np.float32)).view(-1, width + 1)
    return rows[:, :-1], rows[:, -1]


def reads_text(model: Model) -> bool:
    """Whether it is the bare image tower of a text-image model."""
    if not model.headless or not isinstance(model.module, hugging_face.Network):
        return False
    return hugging_face.from_pretrained("AutoConfig", model).model_type in FAMILIES


def require_thresholds(model: Model, kind: OutputKind) -> None:
    if kind.multi_label and "other" in model.notes:
        raise ConfigError("Tags need no catch-all class: an image with none of them gets none. Leave out --other.")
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


def classifier(
    tower: Model,
    prompts: Prompts | None,
    device: torch.device,
    saved: TeacherInfo | None = None,
    text: TextTower | None = None,
) -> Model:
    """The model itself if there are no prompts. A head that was saved for this very teacher is not made again."""
    if prompts is None:
        return tower
    if not reads_text(tower):
        raise takes_no_names(tower.name)
    if len(set(map(canonical, prompts.names))) < len(prompts.names):
        raise ConfigError(f"Two of the class names ({some(prompts.names)}) are spellings of one name.")
    text, count = text or TextTower(tower, device), len(prompts.names)
    if 4 * count * text.width > MAX_MANIFEST_BYTES * 0.9:
        raise ConfigError(f"{count:,} class names are too many: a cache could not hold their head.")
    head = CosineHead(torch.zeros(count, text.width), torch.zeros(count), text.projection)
    module = ZeroShot(tower.module, head, prompts, text.fingerprint).eval()
    if saved and module.is_that_of(saved):
        module.restore_head(saved)
    else:
        refuse_negations(prompts)
        example = prompts.texts()[0][0]
        console.say(f'{count:,} classes from their names: {some(prompts.names, 12)}; as in "{example}"')
        rows = _rows(text, prompts)
        bias = torch.full((len(rows),), TAG_BIAS * (text.bias or 0))
        bias[count - 1 + len(prompts.descriptions[-1]) :] -= HANDICAP * prompts.has_catch_all
        module.head = head.with_rows(rows * text.scale, bias)
    module.only_ranks = text.bias is None
    output = TRAINED_SOFTMAX if module.only_ranks else SOFTMAX
    model = replace(tower, module=module.eval(), classes=prompts.names, output=output)
    return catch_all.marked(model, prompts.names, prompts.other)


def _rows(text: TextTower, prompts: Prompts) -> Tensor:
    """A class has the mean of its sentences. A catch-all has a row for each description, and for each foreign thing."""
    real = len(prompts.names) - prompts.has_catch_all
    groups = prompts.texts()[:real]
    if prompts.has_catch_all:
        groups += [[each.replace("{}", own) for each in prompts.templates] for own in prompts.descriptions[-1]]
    units = text.embed([each for own in groups for each in own]).split([len(own) for own in groups])
    rows = nn.functional.normalize(torch.stack([own.mean(0) for own in units]), dim=1)
    if not prompts.has_catch_all:
        return rows
    words = resources.files(__package__).joinpath("everyday_things.txt").read_text().splitlines()
    things = text.embed([prompts.templates[0].replace("{}", word) for word in words])
    return torch.cat([rows, things[_foreign(things, rows[:real])]])


def _foreign(things: Tensor, classes: Tensor) -> Tensor:
    """A mask of the things far from every class. A near one, such as "shoe" for "boot", would take its photos."""
    centre = things.mean(0)
    things, classes = (nn.functional.normalize(each - centre, dim=1) for each in (things, classes))
    nearness = (things @ classes.T).amax(1)
    return nearness <= max(NEAR, float(nearness.median()))
