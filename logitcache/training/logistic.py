"""Logistic regression on frozen features, with its penalty and its temperature chosen on held-out folds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from logitcache import console

# On the mean loss, for centred features of mean squared length 1. Each fit starts from the one before it.
PENALTIES = (10.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5)
UNTESTED_PENALTY = 0.01  # where nothing can be held out
FOLDS = 5
ENOUGH_HELD_OUT = 2000  # images; once as many have been held out, the other folds are not run
ITERATIONS = 100


@dataclass(frozen=True)
class Problem:
    features: Tensor  # [N, D]
    labels: Tensor  # [N]
    weights: Tensor  # [N]: of each image's loss
    prior: Tensor  # [N, C]: logits that the fit adds to, and so shrinks towards

    def take(self, chosen: Tensor) -> "Problem":
        return Problem(self.features[chosen], self.labels[chosen], self.weights[chosen], self.prior[chosen])


@dataclass(frozen=True)
class Fit:
    """The calibrated logits are (prior + features @ weight.T + bias) / temperature."""

    weight: Tensor
    bias: Tensor
    penalty: float
    temperature: float
    held_out: Tensor  # positions
    held_out_labels: Tensor
    held_out_logits: Tensor  # each by a head that had not seen the image, before the temperature

    @property
    def held_out_predictions(self) -> Tensor:
        return self.held_out_logits.argmax(1)


class Standardised:
    """Centred features of mean squared length 1, and then a constant one, whose weight is the bias."""

    def __init__(self, features: Tensor) -> None:
        self._centre = features.mean(0)
        self._scale = float((features - self._centre).square().sum(1).mean().sqrt().clamp(min=1e-12))
        self.features = nn.functional.pad((features - self._centre) / self._scale, (0, 1), value=1.0)

    def weight_and_bias(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The layer that does to the original features what these rows do to the standardised ones."""
        weight = rows[:, :-1] / self._scale
        return weight, rows[:, -1] - weight @ self._centre


def fit(problem: Problem, seed: int, groups: np.ndarray | None = None) -> Fit:
    """`groups` has a number for each image. Those with the same one, such as copies, are held out together."""
    inputs = Standardised(problem.features)
    problem = Problem(inputs.features, problem.labels, problem.weights, problem.prior)
    held, by_penalty = _cross_validate(problem, seed, np.arange(len(problem.labels)) if groups is None else groups)
    labels, weights = problem.labels[held], problem.weights[held]
    penalty, temperature, best = UNTESTED_PENALTY, 1.0, 0
    if len(held):
        temperatures, losses = zip(*(calibrate(logits, labels, weights) for logits in by_penalty))
        best = int(np.argmin(losses))
        penalty, temperature = PENALTIES[best], temperatures[best]
    return Fit(*inputs.weight_and_bias(solve(problem, penalty)), penalty, temperature, held, labels, by_penalty[best])


def refit(problem: Problem, penalty: float) -> tuple[Tensor, Tensor]:
    """The weight and bias that `fit` gives if it chooses this penalty."""
    inputs = Standardised(problem.features)
    return inputs.weight_and_bias(solve(replace(problem, features=inputs.features), penalty))


def folds_of(labels: np.ndarray, seed: int) -> np.ndarray:
    """Deals the images out class by class, so that each fold has its share of each."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    folds = np.empty(len(labels), np.int64)
    folds[shuffled[np.argsort(labels[shuffled], kind="stable")]] = np.arange(len(labels)) % FOLDS
    return folds


def _cross_validate(problem: Problem, seed: int, groups: np.ndarray) -> tuple[Tensor, list[Tensor]]:
    """Returns the positions of the held-out images, and their logits under each penalty."""
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    folds = torch.from_numpy(folds_of(problem.labels.cpu().numpy()[firsts], seed)[places]).to(problem.labels.device)
    count = min(FOLDS, math.ceil(ENOUGH_HELD_OUT * FOLDS / len(folds)))
    held, logits = [], [list[Tensor]() for _ in PENALTIES]
    with console.Progress("cross-validating", count * len(PENALTIES) * len(folds)) as progress:
        for fold in range(count):
            training = problem.take(folds != fold)
            # With no prior, a class's only image says nothing about a head that has never seen that class.
            fair = torch.isin(problem.labels, training.labels) | problem.prior.any()
            held.append(torch.nonzero((folds == fold) & fair)[:, 0])
            test, rows = problem.take(held[-1]), None
            for own, penalty in zip(logits, PENALTIES):
                rows = solve(training, penalty, rows)
                own.append(test.prior + test.features @ rows.T)
                progress.advance(len(folds))
    return torch.cat(held), [torch.cat(own) for own in logits]


def solve(problem: Problem, penalty: float, start: Tensor | None = None) -> Tensor:
    """Minimises the mean cross-entropy plus penalty / 2 × the squared weights, and returns those as [C, D].

    A class with no image takes no part, or the fit would learn never to predict it.
    """
    present, labels = problem.labels.unique(return_inverse=True)
    whole = problem.features.new_zeros(problem.prior.shape[1], problem.features.shape[1])
    if len(present) < 2:
        return whole
    prior, weights = problem.prior[:, present], problem.weights / problem.weights.sum().clamp(min=1e-12)

    def loss(rows: Tensor) -> Tensor:
        return nn.functional.cross_entropy(prior + problem.features @ rows.T, labels, reduction="none") @ weights

    whole[present] = minimise(loss, penalty, (whole if start is None else start)[present])
    return whole


def minimise(loss: Callable[[Tensor], Tensor], penalty: float, start: Tensor) -> Tensor:
    """The weights with the lowest loss plus penalty / 2 × their squares."""
    rows = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [rows], max_iter=ITERATIONS, history_size=10, tolerance_grad=1e-6, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        total = loss(rows) + penalty / 2 * rows.square().sum()
        total.backward()
        return total.detach()

    optimizer.step(objective)
    return rows.detach()


def calibrate(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[float, float]:
    """Returns the temperature with the lowest cross-entropy, and that loss.

    Each label is given the chance of being wrong that N right answers in a row still leave, 1 / (N + 2). Otherwise a
    few easy images would make the head infinitely sure.
    """
    doubt, weights = 1 / (len(labels) + 2), weights / weights.sum().clamp(min=1e-12)
    targets = nn.functional.one_hot(labels, logits.shape[1]) * (1 - doubt) + doubt / logits.shape[1]
    low, high = math.log(1e-5), math.log(1e3)
    for _ in range(30):  # the loss is convex in 1 / temperature, so its slope changes sign once
        middle = (low + high) / 2
        too_sure = (((logits / math.exp(middle)).softmax(1) - targets) * logits).sum(1) @ weights > 0
        low, high = (middle, high) if too_sure else (low, middle)
    temperature = math.exp(high)
    return temperature, float(nn.functional.cross_entropy(logits / temperature, targets, reduction="none") @ weights)
