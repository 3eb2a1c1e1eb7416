"""Lets a stage change the settings of the whole process, and gives the caller its own back."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import cv2
import numpy as np

from logitcache.late import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def puts_back_settings(stage: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Threads, generators and CUDA's switches are as they were once the stage has ended, however it ends."""

    @functools.wraps(stage)
    def wrapped(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with _kept():
            return stage(*arguments, **keywords)

    return wrapped


@contextlib.contextmanager
def _kept() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        undo.callback(np.random.set_state, np.random.get_state())  # a model's own code may draw from these two
        undo.callback(random.setstate, random.getstate())
        if "torch" in sys.modules:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            if torch.cuda.is_initialized():  # asking would otherwise start CUDA, which a run on the CPU must not
                undo.callback(torch.cuda.set_device, torch.cuda.current_device())
                undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        cv2.setNumThreads(0)
        yield
