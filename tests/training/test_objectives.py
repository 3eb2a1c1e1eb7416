"""The objectives on logits, against slow and obvious versions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from logitcache.targets import topk_softmax
from logitcache.training import methods
from logitcache.training.methods.parts.contract import LossInput, Setup

STUDENT = SimpleNamespace(output=SimpleNamespace(multi_label=False))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kl(p, q):
    return (p * (p / q).log()).sum()


def reference(name, student, teacher, batch, temperature):
    ys, yt = (student / temperature).softmax(1), (teacher / temperature).softmax(1)
    if name == "hard":
        return -student.log_softmax(1)[range(len(ys)), teacher.argmax(1)].mean()
    if name == "dist":
        rows, columns = (np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(s, t)]) for s, t in ((ys, yt), (ys.T, yt.T)))
        return temperature**2 * (2 * (1 - rows) + 3 * (1 - columns))
    total = 0
    for s, t, label, partner, ratio in zip(ys, yt, batch.labels, batch.partner_labels, batch.mix_ratio):
        if name != "dkd":
            total += kl(t, s) if name == "kl" else -(t * s.log()).sum()
            continue
        for y, share in ((label, ratio), (partner, 1 - ratio)):
            y = y if y >= 0 else t.argmax()
            rest = torch.arange(len(t)) != y
            binary = kl(torch.stack([t[y], 1 - t[y]]), torch.stack([s[y], 1 - s[y]]))
            total += share * (2 * binary + 3 * kl(t[rest] / t[rest].sum(), s[rest] / s[rest].sum()))
    return temperature**2 * total / len(ys)


def loss_input(student, teacher):
    labels = torch.arange(8) % (student.shape[1] + 1) - 1
    batch = SimpleNamespace(labels=labels, partner_labels=labels.roll(3), mix_ratio=torch.rand(8))
    return LossInput(student, teacher.log_softmax(1).clamp(min=topk_softmax.IMPOSSIBLE), batch)


@pytest.mark.parametrize("name", list(methods.available("objective")))
def test_objectives_equal_their_formulas(name):
    given = loss_input(2 * torch.randn(8, 5), 2 * torch.randn(8, 5))
    arguments = {"dist": {"beta": 2, "gamma": 3}, "dkd": {"alpha": 2, "beta": 3}}.get(name, {})
    loss = methods.create("objective", name, arguments, Setup(STUDENT, temperature=3.0)).logit_loss(given).mean().item()
    assert loss == pytest.approx(float(reference(name, given.logits, given.teacher, given.batch, 3.0)), rel=1e-4)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("name", list(methods.available("objective")))
def test_objectives_stay_finite_for_a_saturated_teacher(name, classes):
    student = torch.randn(8, classes, requires_grad=True)
    loss = (
        methods.create("objective", name, {}, Setup(STUDENT, temperature=1.0))
        .logit_loss(loss_input(student, 1e6 * torch.randn(8, classes)))
        .mean()
    )
    loss.backward()
    assert 0 < loss < 50 and student.grad.isfinite().all() and student.grad.any()
