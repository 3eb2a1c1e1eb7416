"""The page's words. A teacher may be the one that is wrong, so a difference from it is not called a mistake."""

from dataclasses import dataclass

from logitcache.models.classes import imagenet


@dataclass(frozen=True)
class Wording:
    reference: str  # what the model is compared with
    score: str
    mistake: str
    right: str
    caveat: str


LABELS = Wording("label", "accuracy", "mistake", "right", "Some may be wrong labels.")
TEACHER = Wording("teacher", "agreement", "disagreement", "the teacher's too", "Either of the two may be right.")


def shown_name(name: str) -> str:
    """A WordNet id gets its English name."""
    text = imagenet.description(name)
    return f"{text.split(',')[0]} ({name})" if text else name
