"""What `train` and `distill` write beside a model's weights."""

from typing import Any, TypedDict

from logitcache.models.int8_layers import Ranges

NOTES = "logitcache.json"


class ModelNotes(TypedDict, total=False):
    """The content of that file. A model from elsewhere has none of these keys, and further keys are kept."""

    # How it was made:
    command: str
    data: str
    images: int
    teachers: list[str]
    recipe: dict[str, Any]
    val_fraction: float
    holds_out: str | None  # "labelled" or "any", if the run chose its validation images unasked
    learnt: dict[str, Any]  # its training images, as `Learnt.stored` gives them; loading adds the `run` folder
    validated_on_training_set: bool
    unasked: list[str]  # the settings that the run chose for itself, which `save` does not inherit
    # How to use it:
    task: str
    aliases: dict[str, int]  # its output for each canonical class name of its data
    other: str  # its catch-all class
    pixel_range: tuple[float, float] | None
    thresholds: dict[str, float] | None  # by class: the probability from which a tag counts as present
    int8_ranges: Ranges  # those that `-c qat` has learnt
    # What it costs and scores:
    parameters: int
    macs: int
    epoch: int
    scores: dict[str, Any] | None
    agreement: float  # with the teacher, where the validation images have no labels
    # Of a probe:
    backbone: str
    size: tuple[int, int]
    validation_images: int
    probe: dict[str, Any]
    identity: dict[str, Any]
    seconds: float
