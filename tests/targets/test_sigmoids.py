"""Sigmoid records, their losses and their metrics, each against a slow and obvious version."""

import numpy as np
import pytest
import torch
from torch import nn

from logitcache.models.model import Model
from logitcache.models.output_kinds import SIGMOIDS
from logitcache.replay.batch import Batch
from logitcache.scoring import average_precision
from logitcache.targets import Targets
from logitcache.targets.kind import TargetSpec, TeacherOutput
from logitcache.targets.topk_sigmoid import mean_log_odds
from logitcache.training import methods
from logitcache.training.methods.parts.contract import Setup
from logitcache.training.tasks.tagging import Tagging


def logits(seed, classes=7):
    return 5 * torch.randn(6, classes, generator=torch.Generator().manual_seed(seed))


def test_the_others_get_their_mean_and_an_absent_class_nothing():
    dense = logits(0).index_fill(1, torch.tensor([3]), -torch.inf)
    dense[0, 0] = 14  # a probability that fp16 would round to 1
    targets = Targets(TargetSpec(2, 7, absent=[3], multi_label=True))
    records = targets.encode(TeacherOutput(log_odds=dense))
    rebuilt = targets.decode(records).log_odds
    for row, probabilities in zip(rebuilt.sigmoid(), dense.sigmoid()):
        others = probabilities.argsort(descending=True)[2:-1]
        torch.testing.assert_close(
            row, probabilities.index_fill(0, others, probabilities[others].mean()), rtol=0.01, atol=0
        )
    assert rebuilt[0, 0] == 14
    summary = targets.summarised({name: values.numpy() for name, values in records.items()})
    np.testing.assert_allclose(
        summary["retained"], dense.sigmoid().topk(2).values.sum(1) / dense.sigmoid().sum(1), 0.01
    )


@pytest.mark.parametrize("shift", [0, -25])
def test_the_distance_is_zero_for_the_same_output_and_large_for_another_however_unsure(shift):
    (kind,) = Targets(TargetSpec(3, 7, multi_label=True)).kinds
    same, other = (TeacherOutput(log_odds=logits(seed) + shift) for seed in (0, 1))
    assert kind.distance(kind.encode(same), same).views.max() < 1e-5
    assert kind.distance(kind.encode(same), other).views.mean() > 0.3


def test_a_mean_passes_over_what_is_absent():
    log_odds = torch.tensor([[0.2, 0.6], [0.2, 0], [0, 0]]).logit()
    torch.testing.assert_close(mean_log_odds(log_odds, 1).sigmoid(), torch.tensor([0.4, 0.2, 0]))


def test_a_cache_of_all_classes_has_no_rest():
    targets = Targets(TargetSpec(7, 7, multi_label=True))
    records = targets.encode(TeacherOutput(log_odds=logits(0)))
    targets.kinds[0].validate({name: values.numpy() for name, values in records.items()})
    torch.testing.assert_close(targets.decode(records).log_odds, logits(0).half().float())


@pytest.mark.parametrize("name", ["kl", "soft_ce", "hard"])
def test_objectives_sum_a_loss_of_two_outcomes_over_the_classes(name):
    student, teacher = logits(0), logits(1).index_fill(1, torch.tensor([3]), -torch.inf)
    model = Model(nn.Identity(), "student", (8, 8), (0,), (1,), output=SIGMOIDS)
    objective = methods.create("objective", name, {}, Setup(model, temperature=3))
    p, q = (teacher.double() / 3).sigmoid(), (student.double() / 3).sigmoid()
    if name == "hard":
        p, q = (teacher > 0).double(), student.double().sigmoid()
    expected = -(p * q.log() + (1 - p) * (1 - q).log())
    if name == "kl":
        expected += p.xlogy(p) + (1 - p).xlogy(1 - p)
    got = objective.loss(student, TeacherOutput(log_odds=teacher), None)
    torch.testing.assert_close(got, expected.sum(1).float() * (1 if name == "hard" else 9))


def test_tags_mix_like_the_images_and_say_nothing_of_unlabelled_ones_or_unnamed_classes():
    labels = torch.tensor([[1, 0, 0], [1, 1, 0], [-1, -1, -1]], dtype=torch.int8)
    ratio, outputs = torch.tensor([0.25, 0.5, 1]), logits(0, 3)[:3]
    batch = Batch(None, torch.arange(3), labels, None, labels.roll(-1, 0), ratio, [], {}, None, None)
    task = Tagging([], 0, torch.ones(3), torch.tensor([True, True, False]))

    def entropy(row, target):
        return nn.functional.binary_cross_entropy(outputs[row, :2].sigmoid(), torch.tensor(target), reduction="sum")

    expected = torch.tensor([entropy(0, [1, 0.75]), entropy(1, [1.0, 1.0]) / 2, 0])
    torch.testing.assert_close(task.label_loss(outputs, batch), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("levels", [3, 1000])
def test_average_precision_and_the_best_threshold(levels):
    generator = np.random.default_rng(0)
    truth = generator.random(60) < 0.3
    scores = ((generator.random(60) + 0.4 * truth) * levels).round()
    expected = np.mean([truth[scores >= score].mean() for score in scores[truth]])
    assert average_precision.average_precision(scores, truth) == pytest.approx(expected)

    def f1(threshold):
        return 2 * (truth & (scores >= threshold)).sum() / (truth.sum() + (scores >= threshold).sum())

    best = average_precision.best_threshold(scores, truth)
    assert f1(best) == max(map(f1, scores)) and best not in scores
