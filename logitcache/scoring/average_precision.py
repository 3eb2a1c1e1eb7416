"""Average precision, and the thresholds at which classes that each stand alone count as present."""

import numpy as np


def _curve(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each distinct score from the top: itself, how many images reach it, and how many of those are positive."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    return scores[order][ends], ends + 1, truth[order].cumsum()[ends]


def average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """The mean, over one class's positives, of the precision at that image's score. It is not interpolated."""
    _, taken, right = _curve(scores, truth)
    return float((np.diff(right, prepend=0) * right / taken).sum() / right[-1])


def by_class(scores: np.ndarray, truth: np.ndarray) -> dict[int, float]:
    """From [N, C] each: the average precision in percent of every class that has a positive."""
    present = np.flatnonzero(truth.any(0)).tolist()
    return {place: 100 * average_precision(scores[:, place], truth[:, place]) for place in present}


def best_threshold(scores: np.ndarray, truth: np.ndarray) -> float:
    """The threshold with the highest F1. It lies midway between two scores, so that rounding moves no image over it."""
    values, taken, right = _curve(scores, truth)
    best = int((right / (taken + right[-1])).argmax())
    below = values[best + 1] if best + 1 < len(values) else values[best] - 1
    return float(values[best] + below) / 2
