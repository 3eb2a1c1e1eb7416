"""The answers of an exported image classifier, from its own runtime. Importing torch would take most of the time."""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from logitcache import console
from logitcache.config.commands import PredictConfig
from logitcache.config.fields import parse_size
from logitcache.data import discovery
from logitcache.data.source import modality_of
from logitcache.errors import LogitcacheError
from logitcache.models import framing
from logitcache.models.formats import runtimes
from logitcache.remote.url import is_location
from logitcache.runtime import processes
from logitcache.stages.predict.answers import Answers, Images

BATCH = 16
_PLAIN_KEYS = {"model", "data", "topk", "output", "batch_size", "workers", "threads"}


def opened(config: PredictConfig) -> runtimes.Runtime | None:
    """None unless the model is a file that picks one of its named classes, and is asked for just that."""
    if is_location(config.data) and modality_of(config.data.name) not in (None, "image"):
        return None
    if not isinstance(config.model, str | os.PathLike) or not config.model_fields_set <= _PLAIN_KEYS:
        return None
    if (path := Path(os.path.expanduser(config.model))).suffix.lower() not in runtimes.BY_SUFFIX:
        return None
    _, file = runtimes.read(path, config.threads or processes.cores())
    said = file.metadata
    is_plain = set(said.get("traits", ["unknown"])) <= {"single_label"} and not said.get("clip")
    return file if is_plain and len(said.get("classes", ())) > 1 else None


def answers(config: PredictConfig, file: runtimes.Runtime, images: Images) -> Answers:
    said = file.metadata
    transform = framing.transform(parse_size(said["size"]), said["interpolation"], said["crop_pct"], said["crop_mode"])
    samples, size = images.samples, config.batch_size or BATCH

    def probabilities() -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(processes.cores()) as threads, console.Progress("predicting", len(samples)) as progress:
            for start in range(0, len(samples), size):
                keys, rows = samples.keys[start : start + size], samples.rows[start : start + size]
                roots = discovery.requested(images.roots, keys, rows)
                framed = functools.partial(framing.of_sample, transform, said["crop_mode"], roots)
                logits = file(np.stack(list(threads.map(framed, keys, rows))).copy("C"))
                if not np.isfinite(logits).all():
                    raise LogitcacheError(f"{config.model} gave outputs that are not finite. Its weights are broken.")
                logits = np.pad(logits, ((0, 0), (int(logits.shape[1] == 1), 0)))  # a lone logit is a no and a yes
                shares = np.exp(logits - logits.max(1, keepdims=True))
                yield shares / shares.sum(1, keepdims=True)
                progress.advance(len(keys))

    return Answers(images, said["classes"], probabilities())
