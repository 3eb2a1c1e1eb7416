"""Settings that name a teacher and say how it runs."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from logitcache.config.fields import Changeable, Count, Models, several
from logitcache.config.settings import Settings


def _template(text: str) -> str:
    if "{}" not in text:
        raise ValueError("A template needs {} where the class goes, as in 'a photo of a {}.'")
    return text


Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Templates = Annotated[tuple[Annotated[str, AfterValidator(_template)], ...], BeforeValidator(several)]


class PromptConfig(Settings):
    class_names: Changeable[Any] = None
    """Makes a CLIP or SigLIP model a [classifier](models.md#class-names): `a,b,c`, a mapping, or a file."""
    templates: Changeable[Templates] = ()
    """Sentences into whose `{}` each name or description is put. Default: `a photo of a {}.` and a bare `{}`."""
    class_shares: Changeable[Literal["equal"] | dict[str | int, Annotated[float, Field(gt=0)]] | None] = None
    """How common each of `class_names` is known to be in the data: `equal`, or shares or counts by name."""
    other: Changeable[Name | None] = None
    """The name of a [catch-all class](models.md#none-of-these), which comes last."""


class TeacherConfig(PromptConfig):
    teacher: Changeable[Models] = ()
    """The teacher: a MODEL or a `Teacher`. Several make an ensemble. Default: the one that the cache remembers."""
    teacher_kwargs: Changeable[dict[str, Any] | None] = None
    """Arguments for the teacher's constructor."""
    teacher_mean: Changeable[Annotated[tuple[float, ...], BeforeValidator(several)]] = ()
    """Replaces the teacher's mean, which a bare checkpoint file does not state."""
    teacher_std: Changeable[Annotated[tuple[float, ...], BeforeValidator(several)]] = ()
    """Replaces the teacher's std."""
    micro_batch: Changeable[Count | None] = None
    """Views per forward pass of the teacher. Default: suits the device and the view size."""
    backend: Changeable[Literal["eager", "compile", "onnx"]] = "eager"
    """How the teacher runs: plain torch, `torch.compile`, or ONNX Runtime on the CPU (the `onnx` extra)."""
