"""Proves that a teacher's backbone is the one whose embeddings a cache holds: by its response, or on a few views."""

import os
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.cache.manifest import Manifest
from logitcache.config.commands import SaveConfig
from logitcache.config.teacher import TeacherConfig
from logitcache.data.locate import Located
from logitcache.errors import CacheError
from logitcache.models import loading, weights
from logitcache.models.formats import probe_folder, timm_models
from logitcache.models.heads import CosineHead, HeadedBackbone
from logitcache.models.teachers import zero_shot
from logitcache.models.teachers.cache_teachers import Teachers
from logitcache.models.teachers.ensemble import Ensemble
from logitcache.replay import open_cache, probes
from logitcache.replay.pairing import Views
from logitcache.replay.plan import Window
from logitcache.runtime.processes import WorkerOptions
from logitcache.targets.embeddings import Embeddings
from logitcache.targets.store import TargetStore
from logitcache.targets.tolerances import tolerance

VIEWS = 4
SAME_RESPONSE = 1e-3  # both were computed in fp32


def other_size(source: TargetStore, what: str, size: tuple[int, ...]) -> CacheError:
    saved, given = ("x".join(map(str, each)) for each in (source.manifest.size, size))
    return CacheError(
        f"{source.folder} holds embeddings of {saved} views, and {what} {given}. "
        f"Use --img-size {saved} for the head, or leave out --from.",
        "different_teacher",
    )


def _other_backbone(source: TargetStore, teacher: Ensemble, reason: str) -> CacheError:
    return CacheError(
        f"{teacher.name} has another backbone than {source.manifest.teachers[0].name}, whose embeddings "
        f"{source.folder} holds: {reason}. Make the head on that backbone, or leave out --from.",
        "different_teacher",
    )


def require_width(source: TargetStore, teacher: Ensemble) -> None:
    if teacher.embedding_size != source.manifest.embedding_size:
        sizes = f"its embeddings have {teacher.embedding_size:,} numbers, not {source.manifest.embedding_size:,}"
        raise _other_backbone(source, teacher, sizes)


class _Constant(nn.Module):
    """Stands in for a backbone that is only ever asked about the built-in picture."""

    def __init__(self, embedding: Tensor) -> None:
        super().__init__()
        self._embedding = embedding

    def forward(self, images: Tensor) -> Tensor:
        return self._embedding.to(images.device).expand(len(images), -1)


def probe_alone(config: SaveConfig, source: TargetStore) -> Teachers | None:
    """A probe's head with no backbone, if what it has noted of that gives the very response of the cache's teacher."""
    spec, saved = config.teacher[0] if len(config.teacher) == 1 else None, source.manifest.teachers[0]
    changes_teacher = config.model_fields_set & TeacherConfig.model_fields.keys() - {"teacher"}
    folder = loading.split_path(os.fspath(spec))[1] if isinstance(spec, str | os.PathLike) else None
    if changes_teacher or not folder or not (folder / probe_folder.HEAD).is_file():
        return None
    stated = loading.read_json(folder / "config.json")
    if not (known := stated.get(probe_folder.KNOWN)):
        return None
    head, embedding = probe_folder.read_head(folder, stated["num_classes"]), torch.tensor([known["embedding"]])
    model = timm_models.described(HeadedBackbone(_Constant(embedding), head), str(spec), stated)
    is_same = (model.size, model.mean, model.std) == (saved.size, saved.mean, saved.std)
    if not (is_same and weights.fingerprint(head) == known["head"] and _gives_response(embedding, source.manifest)):
        return None
    teachers = Teachers.of([replace(model, notes=loading.read_notes(folder))])
    return replace(teachers, infos=[teachers.infos[0].model_copy(update={"weights": known["weights"]})])


def _gives_response(embedding: Tensor, manifest: Manifest) -> bool:
    saved, outputs = manifest.teachers[0], embedding[0]
    if len(outputs) != manifest.embedding_size or (manifest.topk and not saved.prompts):
        return False
    if saved.prompts:
        if not (rows := zero_shot.stored_rows(saved, len(outputs))):  # CLIP's head sits behind a projection
            return False
        outputs = CosineHead(*rows, classes=len(saved.prompts.names))(embedding)[0].detach()
    now, then = (outputs - outputs.mean())[: len(saved.response)], torch.tensor(saved.response)
    return now.shape == then.shape and bool((now - then).norm() <= SAME_RESPONSE * then.norm())


def prove(source: TargetStore, located: Located, teacher: Ensemble) -> None:
    require_width(source, teacher)
    loader = open_cache.view_loader(source, located)
    candidates = Views.of(0, np.arange(min(len(located.samples), 4096)))
    is_lost = np.isin(np.arange(len(located.samples)), located.lost)
    views = candidates[~loader.showing(candidates, is_lost) & loader.stored(candidates)][:VIEWS]
    if not len(views):
        raise CacheError(
            f"--from proves the backbone on a few images, and those of {source.folder} have changed or gone. "
            "Restore them, or pass --data if they have moved.",
            "missing_image",
        )
    (batch,) = loader.batches([Window([views], teacher.specs)], WorkerOptions())
    output, kind = teacher.finite([batch.images]), source.layout.find(Embeddings)
    assert kind and output.embeddings is not None and output.logits is not None
    distance = float(kind.distance(batch.records, output).views.mean())
    limit = tolerance(source, teacher.compute, teacher.kernels, probes.verify(source.manifest).word)[0]
    if not distance <= limit:
        reason = f"on {len(views)} stored views its embeddings differ by {distance:.1%} (allowed: {limit:.1%})"
        raise _other_backbone(source, teacher, reason)
    from_head = teacher.on_embeddings(output.embeddings).logits
    assert from_head is not None
    expected = teacher.kind.probabilities(output.logits.cpu())
    if ((teacher.kind.probabilities(from_head) - expected).abs().sum(1) / expected.sum(1).clamp(min=1)).mean() > limit:
        raise _other_backbone(source, teacher, "its outputs are not those of its last layer")
