"""ImageNet's WordNet ids and their English names, from timm's lists."""

import functools
import re

from logitcache.late import timm

_WORDNET_ID = re.compile(r"n\d{8}")
_info = functools.cache(lambda subset: timm.data.ImageNetInfo(subset))


def is_wordnet_id(name: str) -> bool:
    return bool(_WORDNET_ID.fullmatch(name))


def description(name: str) -> str | None:
    """For example "tench, Tinca tinca"."""
    try:
        return _info("imagenet-1k").label_name_to_description(name) if is_wordnet_id(name) else None
    except KeyError:
        return None


def class_names(names: list[str] | None, count: int) -> list[str] | None:
    """WordNet ids for a model with no names and an ImageNet class count, or with ImageNet's descriptions as names."""
    subset = timm.data.infer_imagenet_subset({"num_classes": count}) if count >= 1000 else None
    if subset is None:
        return names
    ids = list(_info(subset).label_names())
    if names is None:
        return ids
    agreeing = sum(loose(re.split("[,:]", name)[0]) in lemmas(id_) for name, id_ in zip(names, ids))
    return ids if agreeing >= 0.9 * count else names


def loose(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def lemmas(name: str) -> set[str]:
    """The loose spellings by which a class is known."""
    text = description(name) or name
    return {loose(name), loose(text), *(loose(lemma) for lemma in text.split(","))}
