"""Stops a model that would not hear the data, because its sound lies outside the model's band."""

from collections.abc import Sequence

import numpy as np

from logitcache.config.clips import ClipDataConfig
from logitcache.data import samples as sample_lists
from logitcache.data.listing import Root
from logitcache.data.media import band, modalities, streams
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError, some
from logitcache.models.model import Model

PER_CLASS, UNLABELLED, MOST_CLASSES = 5, 40, 200  # files and classes that are tried
UNLABELLED_SHARE = 0.1  # of files with no label, since so many may well be a class
EXCERPT_SECONDS, MOST_EXCERPTS = 5, 12
RATES = (500, 1000, 2000, 4000, 8000, 16_000, 32_000, 48_000, 96_000, 192_000, 384_000, 500_000)


def require(
    model: Model, samples: Samples, roots: Sequence[Root], config: ClipDataConfig, decode_rate: int | None = None
) -> None:
    """Tries a few files of each class. `decode_rate` is that of the views, if the model gets those."""
    if not model.hears or config.out_of_band == "ignore":
        return
    rate, labels = min(model.spec.rate, decode_rate or model.spec.rate), samples.rows["label"]
    lost: dict[str, float] = {}
    for label in np.unique(labels)[:MOST_CLASSES].tolist():
        tried = np.flatnonzero(labels == label)[: PER_CLASS if label >= 0 else UNLABELLED].tolist()
        needed = len(tried) // 2 + 1 if label >= 0 else np.ceil(UNLABELLED_SHARE * len(tried))
        found: dict[str, float] = {}
        for done, position in enumerate(tried):
            if len(found) + len(tried) - done < needed:
                break
            if hertz := _outside(roots, samples.keys[position], samples.rows[position], rate):
                found[samples.keys[position]] = hertz
        if len(found) >= needed:
            lost |= found
    if lost:
        raise ConfigError(_refusal(model, rate, lost))


def _outside(roots: Sequence[Root], key: str, row: np.void, rate: int) -> float | None:
    root, length = roots[row["origin"]], sample_lists.milliseconds(row) / 1000
    seconds = min(length, EXCERPT_SECONDS)
    starts = np.linspace(0, length - seconds, min(int(np.ceil(length / seconds)), MOST_EXCERPTS)).tolist()
    with streams.verified(roots, key, row) as file:
        if not (own := modalities.rate_of(root.modality, file)):
            return None
        excerpts = modalities.excerpts(root.modality, file, starts, seconds, own, root.clip_decoding)
    return band.outside(excerpts, own, rate)


def _refusal(model: Model, rate: int, lost: dict[str, float]) -> str:
    if (hertz := max(lost.values())) > rate / 2:
        wanted = next((each for each in RATES if each >= 2.1 * hertz), RATES[-1])
        limit = f"nothing above {rate // 2:,} Hz"
    else:
        hertz = min(lost.values())
        wanted = next((each for each in reversed(RATES) if band.lowest(each) <= hertz / 2), RATES[0])
        limit = f"no pitch below {band.lowest(rate):g} Hz"
    return (
        f"The sound of {some(sorted(lost), 3)} lies at about {hertz:,.0f} Hz, and at a rate of {rate:,} Hz "
        f"{model.name} hears {limit}. It takes a model that is trained with --set sample_rate={wanted}, and views "
        "with no lower decode_rate. If that sound does not matter: --set out_of_band=ignore"
    )
