"""From the module in training to models that can be scored and shipped."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor

from logitcache.models.model import BatchNorm, Model
from logitcache.replay.plan import view_bytes
from logitcache.runtime import memory, processes
from logitcache.runtime.devices import Compute
from logitcache.runtime.memory import Reclaimable
from logitcache.runtime.ranks import World
from logitcache.scoring.agreement import Agreement
from logitcache.scoring.top1 import Validation
from logitcache.training import methods
from logitcache.training.batches.sampler import BatchSampler
from logitcache.training.methods.parts.calibration import calibrating
from logitcache.training.methods.parts.contract import Transform
from logitcache.training.step.training_step import MEMORY_ADVICE


@dataclass(frozen=True)
class Evaluator:
    transforms: Sequence[Transform]
    validation: Validation | Agreement | None
    recalibration: int  # batches; 0 leaves it to the transforms
    parts: int  # in which a batch goes through the model
    sampler: BatchSampler
    compute: Compute
    world: World
    reclaimable: Reclaimable
    catch_all: tuple[int, float] | None = None  # its output, and the points that its threshold may cost
    _kept_views: dict[int, list[Tensor]] = field(default_factory=dict)  # by the number of batches

    @property
    def batch_size(self) -> int:
        """With no gradients to keep, fp32 at twice the batch needs less of a GPU's memory than a step."""
        size = max(-(-self.sampler.batch_size // self.world.size // self.parts), 8)
        return 2 * size if self.compute.device.type == "cuda" else size

    def exported(self, trained: Model) -> Model:
        """`trained` itself, if there is nothing to fold or recalibrate."""
        return self._with_room(lambda: self._recalibrated(methods.exported(self.transforms, trained)))

    def variants(self, trained: Model) -> dict[str, Model]:
        return {name: self._recalibrated(model) for name, model in methods.variants(self.transforms, trained).items()}

    def scores(self, model: Model) -> dict[str, Any] | None:
        """The fields of `Scores` for labelled validation images, and `agreement` for unlabelled ones."""
        validation, device = self.validation, self.compute.device
        if validation is None:
            return None
        network, size = model.network().to(device).eval(), self.batch_size
        if isinstance(validation, Agreement):
            return {"agreement": self._with_room(lambda: validation.score(network, device, self.world, size))}
        return asdict(self._with_room(lambda: validation.score(network, device, self.world, size)))

    def first_views(self, model: Model, batches: int) -> Iterator[Tensor]:
        """This rank's images of the run's first batches as the model takes them: at the final size, and in parts."""
        normalize = model.front().to(self.compute.device)
        for images in self._rendered(batches):
            for part in images.tensor_split(self.parts):
                yield normalize(part.to(self.compute.device))

    def state_dict(self) -> dict[str, Any]:
        """Which images validate the run, so that it keeps to them as the data grows."""
        return self.validation.state_dict() if self.validation else {}

    def _with_room(self, work: Any) -> Any:
        return memory.with_room(work, self.reclaimable, MEMORY_ADVICE)

    def _recalibrated(self, model: Model) -> Model:
        """A copy with BatchNorm's statistics averaged over the run's first batches, at the final size."""
        batches = self.recalibration or max((transform.recalibration for transform in self.transforms), default=0)
        if not batches or not any(isinstance(layer, BatchNorm) for layer in model.module.modules()):
            return model
        module = self.compute.place(copy.deepcopy(model.module))
        with calibrating(module, self.world):
            for images in self.first_views(model, batches):
                module(images)
        return replace(model, module=module)

    def _rendered(self, batches: int) -> Iterator[Tensor]:
        """They are rendered on the CPU, and kept for the next validation if they fit."""
        if batches in self._kept_views:
            yield from self._kept_views[batches]
            return
        sampler = replace(self.sampler, start_size=None, other_specs=(), twins=False)
        size = batches * sampler.batch_size / self.world.size * view_bytes(sampler.specs_at(0))
        keep, kept = size <= processes.spare_memory() / 8, []
        options = replace(self.compute.worker_options, pinned=False)
        rendered = sampler.data.loader.batches(sampler.windows(0, self.world), options)
        for batch in itertools.islice(rendered, batches):
            if keep:
                kept.append(batch.images)
            yield batch.images
        if keep:
            self._kept_views[batches] = kept
