"""A probe's embeddings from a cache that holds them already."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from logitcache.data.samples import Samples
from logitcache.errors import CacheError, ConfigError
from logitcache.remote.url import Location
from logitcache.replay import open_cache
from logitcache.targets.embeddings import Embeddings
from logitcache.targets.store import TargetStore

PROVED = 4  # images
MOST_DISTANCE = 0.5  # of an embedding's length. Rounding and another resizing give 0.1 or 0.2, another backbone over 1


def of(cache: Location, samples: Samples, embed: Callable[[Samples], Tensor]) -> Tensor:
    """`embed` runs the backbone. It gets the images that the cache lacks, and a few to prove that it is the cache's."""
    store = TargetStore(cache)
    kind = store.layout.find(Embeddings)
    if not (kind and store.manifest.recipe.is_plain and store.complete_epochs()):
        raise ConfigError(
            f"{cache} holds no embeddings of whole images. Save it with -c embeddings --set augment=plain."
        )
    place_of = {own: n for n, own in enumerate(open_cache.stored_samples(store).rows["hash"].tolist())}
    positions = np.array([place_of.get(own, -1) for own in samples.rows["hash"].tolist()])
    pairing = open_cache.pairing_of(store)
    views = pairing.views_of(0, positions.clip(min=0))
    seeds = pairing.draw(views).seeds
    is_stored = (positions >= 0) & store.stored(views.epochs, views.rows, seeds)
    if not is_stored.any():
        return embed(samples)
    columns = store.read(views.epochs[is_stored], views.rows[is_stored], seeds[is_stored])
    stored = kind.values({name: torch.from_numpy(values) for name, values in columns.items()})
    fresh = embed(samples.take(np.append(np.flatnonzero(is_stored)[:PROVED], np.flatnonzero(~is_stored))))
    then, now = stored[:PROVED], fresh[: len(stored[:PROVED])]
    if then.shape != now.shape or float(((then - now).norm(dim=1) / now.norm(dim=1)).mean()) > MOST_DISTANCE:
        raise CacheError(
            f"{cache} holds the embeddings of another backbone or size. Leave it out.", "different_teacher"
        )
    embeddings = stored.new_zeros(len(samples), stored.shape[1])
    embeddings[is_stored], embeddings[~is_stored] = stored, fresh[len(now) :]
    return embeddings
