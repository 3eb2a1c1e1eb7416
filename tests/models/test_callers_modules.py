"""A caller's module: what its outputs are taken for, and the state in which it comes back."""

import threading

import pytest
import torch
from colour_models import NUMBERS, make_folders, network, teacher, with_sigmoid, with_softmax
from support import assert_same_cache, views
from torch import nn

import logitcache


@pytest.fixture(autouse=True)
def data(empty):
    make_folders("data", NUMBERS, 1)


def save(model, **settings):
    return logitcache.save(logitcache.SaveConfig(teacher=model, **{"unlabelled": "data", "epochs": 1, **settings}))


def test_probabilities_get_no_second_softmax():
    save(teacher())
    save(with_softmax(), cache="softmax")
    assert_same_cache("cache", "softmax")
    plain, other = (
        logitcache.evaluate(logitcache.EvalConfig(model=m, data="data")) for m in (teacher(), with_softmax())
    )
    assert other.loss == pytest.approx(plain.loss, abs=1e-5)


def test_a_student_that_ends_in_a_softmax_is_refused():
    config = logitcache.TrainConfig(model=with_softmax().module, data="data", img_size=8, epochs=1)
    with pytest.raises(logitcache.ConfigError, match="ends in a softmax"):
        logitcache.train(config)


def test_outputs_that_stand_alone_get_no_softmax():
    save(given := with_sigmoid(), topk=12)
    images, targets = views("cache", 0)
    mean, std = (torch.tensor(each)[:, None, None] for each in (given.mean, given.std))
    torch.testing.assert_close(targets, given.module((images / 255 - mean) / std).detach(), atol=2e-3, rtol=0)


def test_logits_that_happen_to_lie_between_0_and_1_are_logits():
    colour = nn.Sequential(nn.Sigmoid(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert save(logitcache.Teacher(colour, 8)).records == 12


def condition(module):
    layers = [
        (m.training, getattr(m, "stride", 0), len(m._forward_pre_hooks), len(m._forward_hooks))
        for m in module.modules()
    ]
    tensors = module.state_dict(keep_vars=True).values()
    return layers, [(t.data_ptr(), t.stride(), t.requires_grad, t.grad, t.tolist()) for t in tensors]


STAGES = {
    "save and check": lambda m: (save(m), logitcache.check(logitcache.CheckConfig(teacher=m))),
    "plan": lambda m: logitcache.plan(logitcache.PlanConfig(teacher=m, unlabelled="data")),
    "plan's student": lambda m: logitcache.plan(
        logitcache.PlanConfig(teacher=teacher(), student=m.module, data="data")
    ),
    "eval": lambda m: logitcache.evaluate(logitcache.EvalConfig(model=m, data="data")),
    "live": lambda m: logitcache.distill(
        logitcache.DistillConfig(teacher=m, live=True, student=network(), unlabelled="data", img_size=8, epochs=1)
    ),
}


@pytest.mark.parametrize("stage", STAGES)
def test_the_module_comes_back_untouched(stage):
    module = nn.Sequential(nn.Conv2d(3, 3, 1, 2), nn.ReLU(), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 3), *network())
    module[2].eval()
    module[3].requires_grad_(False)
    if stage != "plan's student":
        module.lock = threading.Lock()  # so that it cannot be copied
    before = condition(module)
    STAGES[stage](logitcache.Teacher(module, 8, classes=NUMBERS))
    assert condition(module) == before


def test_a_sigmoid_is_applied_once_in_predictions():
    plain, scores = (
        logitcache.predict(logitcache.PredictConfig(model=m, data="data")) for m in (teacher(), with_sigmoid())
    )
    assert scores.predictions[0].classes[0] == plain.predictions[0].classes[0]
    assert scores.predictions[0].probabilities[0] > 0.99  # a second sigmoid would give at most 0.74
