"""Settings that name a teacher and say how it runs."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from logitcache.config.fields import Changeable, Count, Models, several
from logitcache.config.settings import Settings


class TeacherConfig(Settings):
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
