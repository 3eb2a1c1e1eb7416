"""Names the keys that were given and cannot have any effect in this run."""

from typing import Any

from logitcache import console
from logitcache.config.teacher import TeacherConfig
from logitcache.config.training import TrainerConfig
from logitcache.errors import some
from logitcache.models.model import BatchNorm
from logitcache.scoring.agreement import Agreement
from logitcache.training.run import Run
from logitcache.training.step.drop_path import RampedDropPath

_NO_LOGITS = "it uses no logits. An extra objective has its own keys, such as extra_objectives.contrastive.temperature"


def warn(config: TrainerConfig, student: Any, run: Run, render: str) -> None:
    """`config` is as the user gave it. A key at its default is passed over: a run's config.yaml holds them all."""
    loss, ranks = run.training_step.loss, run.training_step.world.size
    live, validated = getattr(config, "live", False), run.evaluator.validation is not None
    teacher_runs = live or isinstance(run.evaluator.validation, Agreement)
    is_module = not isinstance(student, str) and not run.student.architecture
    has_momentum = "momentum" in run.training_step.optimization.optimizer.defaults
    reasons = [
        (config.lr is not None, ["lr_base"], "lr is given"),
        (not has_momentum, ["momentum"], f"opt={config.opt} has none; see opt_kwargs.betas"),
        (not config.label_weight, ["smoothing"], "label_weight is 0"),
        (not loss.task.learns_from_outputs, ["class_weights", "restrict_classes"], "the student has no classes"),
        (loss.objective is None, ["objective", "objective_kwargs", "temperature", "tail"], _NO_LOGITS),
        (getattr(config, "objective", None) == "hard", ["temperature"], "objective=hard takes the top class"),
        (run.student.output.multi_label, ["tail"], "the tail of sigmoids is always flat"),
        (live, ["tail"], "a live teacher gives every class"),
        (not teacher_runs, list(TeacherConfig.model_fields), "the targets come from the cache, unless --live is given"),
        (not validated, ["eval_metric", "keep_best", "restrict_classes"], "there are no validation images"),
        (len(run.sampler.sizes()) == 1, ["start_size"], "it is not below the model's size"),
        (is_module, ["model_kwargs", "drop_path", "pretrained"], "the student is a module that is already built"),
        (not _has(run, RampedDropPath), ["drop_path_ramp"], "the student has no stochastic depth; set drop_path"),
        (not _has(run, BatchNorm), ["freeze_bn", "recalibrate_bn"], "the student has no BatchNorm"),
        (ranks == 1, ["sync", "sync_bn"], "there is one rank"),
        (render == "cpu", ["resident_mb"], "views are rendered on the CPU"),
    ]
    defaults = {key: field.get_default(call_default_factory=True) for key, field in type(config).model_fields.items()}
    changed = {key for key, value in config if _as_list(value) != _as_list(defaults[key])}
    changed -= set() if config.pretrained else {"pretrained"}
    for applies, keys, reason in reasons:
        if applies and (idle := [key for key in keys if key in changed]):
            changed -= set(idle)
            console.warn(f"This run ignores {some(idle)}: {reason}.")


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _has(run: Run, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in run.student.module.modules())
