"""Proves that a teacher's backbone is the one whose embeddings a cache holds, by running it on a few stored views."""

import numpy as np

from logitcache.data.locate import Located
from logitcache.errors import CacheError
from logitcache.models.teachers.ensemble import Ensemble
from logitcache.replay import open_cache, probes
from logitcache.replay.pairing import Views
from logitcache.replay.plan import Window
from logitcache.runtime.processes import WorkerOptions
from logitcache.targets.embeddings import Embeddings
from logitcache.targets.store import TargetStore
from logitcache.targets.tolerances import tolerance

VIEWS = 4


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
