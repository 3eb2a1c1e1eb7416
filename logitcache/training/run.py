"""One student in training, with its losses, optimiser, validation and folder. It knows nothing of the loader."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from logitcache import console
from logitcache.errors import ConfigError
from logitcache.models import students
from logitcache.models.model import Model
from logitcache.replay.batch import Batch
from logitcache.replay.stream import ViewStream
from logitcache.runtime.ranks import World
from logitcache.scoring import chance
from logitcache.training import methods
from logitcache.training.batches.sampler import BatchSampler
from logitcache.training.divergence import DivergenceWatch, FailedRun
from logitcache.training.evaluator import Evaluator
from logitcache.training.methods.parts import reshaping
from logitcache.training.output import run_identity
from logitcache.training.output.run_folder import RunFolder
from logitcache.training.step.training_step import TrainingStep

VALIDATION_IS_DUE = "validation_is_due"  # in a checkpoint from just before a validation


@dataclass
class Run:
    student: Model  # as its transforms have prepared it
    sampler: BatchSampler
    training_step: TrainingStep
    evaluator: Evaluator
    divergence: DivergenceWatch
    folder: RunFolder
    steps: int = 0  # done
    validation_may_fail: bool = False  # its images come from a server, so a checkpoint goes before it
    prefers_last: bool = False  # its validation images are a share that it has held out unasked

    def __post_init__(self) -> None:
        self._optimization = self.training_step.optimization
        self._loss: float | None = None
        self._agreements: list[tuple[int, float]] = []  # in this epoch: steps, and the agreement over them
        self._reshaper = reshaping.reshaper_of(self.evaluator.transforms)
        if self._reshaper:
            self._start_reshaper(self._reshaper)
        resumed = self.folder.resumed
        has_model = self.folder.ranking or (resumed and resumed.get(VALIDATION_IS_DUE))
        if resumed and not has_model and resumed["step"] >= self.sampler.epochs * resumed["epoch_steps"]:
            raise ConfigError(
                f"{self.folder.path} is past epoch {self.sampler.epochs}, but has no model to export yet. "
                "Give a larger --epochs."
            )

    def _start_reshaper(self, reshaper: reshaping.Reshaper) -> None:
        step = self.training_step
        if copying := [method.name for method in step.loss.methods if method.copies_student]:
            raise ConfigError(
                f"{copying[0]} keeps a copy of the student, whose shape {reshaper.name} changes. Drop one."
            )
        facts = reshaping.RunFacts(
            student=self.student.module,
            average=self._average,
            steps=self.sampler.steps,
            batch_size=self.sampler.batch_size,
            watched_layers=step.loss.student_layers,
            fixed_shapes=step.graphs.enabled or step.compute.device.type != "cpu",
            views=functools.partial(self.evaluator.first_views, self.student),
        )
        reshaper.start(facts)

    def step(self, batch: Batch) -> None:
        reshaper = self._reshaper
        if reshaper and reshaper.is_due(self.steps):
            self._equalize()
            with self.training_step.rebuilding():
                facts = reshaper.reshape(self.steps)
            self.folder.log({"event": reshaper.name, "step": self.steps, **facts})
        self.training_step(batch, self.steps)
        if reshaper:
            reshaper.end(self.steps)
        self.steps += 1
        if self.steps == 1:
            self.divergence.first_loss = self.training_step.world.broadcast(self.training_step.meter.loss_so_far())

    @property
    def _average(self) -> nn.Module | None:
        return self._optimization.ema.module if self._optimization.ema else None

    @property
    def logs_now(self) -> bool:
        return not (self.steps % self.sampler.epoch_steps and self.steps % self.folder.config.log_every)

    def log_if_due(self, stream: ViewStream) -> dict[str, Any] | None:
        """Returns the line, if it has written one."""
        return self.log(stream, self.training_step.world) if self.logs_now else None

    def log(self, stream: ViewStream, world: World, **facts: Any) -> dict[str, Any]:
        """Writes and returns a line with the figures of the ranks of `world`."""
        steps, figures = self.training_step.meter.read(stream.waited, world)
        line = {"event": "train", "step": self.steps, "epoch": self.steps / self.sampler.epoch_steps}
        line |= {"lr": self._optimization.current_lr, **figures, "render": stream.render, **facts}
        self.folder.log(line)
        self._loss = figures["loss"]
        if figures["agreement"] is not None:
            self._agreements.append((steps, figures["agreement"]))
        if world is self.training_step.world:  # all ranks must come to the same verdict
            self.divergence.add(steps, figures)
        return line

    def validates_at(self, step: int) -> bool:
        epoch, within = divmod(step, self.sampler.epoch_steps)
        return not within and (epoch % self.folder.config.val_every == 0 or step == self.sampler.steps)

    def validate_or_save(self, checkpoint: bool) -> None:
        """Validates where the settings call for it, which ends with a checkpoint. Otherwise writes one if asked."""
        epoch, within = divmod(self.steps, self.sampler.epoch_steps)
        if self.validates_at(self.steps):
            self._validate(epoch)
        elif checkpoint:
            self.save()
        if not within:
            self._agreements = []

    def no_better_than_chance(self) -> FailedRun | None:
        """An error, if the validation images show that of the best epoch."""
        validation, scores = self.evaluator.validation, self.folder.ranking[0]["scores"]
        if validation is None:
            return None
        message = chance.failure(validation.standing(scores), len(validation.samples))
        return FailedRun(message) if message else None

    def save(self) -> None:
        """Writes a checkpoint. All ranks must call it."""
        self._equalize()
        self.folder.save(self.state_dict())

    def _validate(self, epoch: int) -> None:
        self._equalize()
        if self._reshaper and not self._reshaper.can_export:
            self.folder.save(self.state_dict())
            self._announce(epoch, None)
            return
        if self.validation_may_fail:
            self.folder.save(self.state_dict() | {VALIDATION_IS_DUE: True})
        trained = self.student if self._average is None else replace(self.student, module=self._average)
        # The floor's head was fitted to the statistics that the student came with.
        model = self.evaluator.exported(trained) if epoch else methods.exported(self.evaluator.transforms, trained)
        if self.steps == self.sampler.steps:
            self.divergence.check_end()
        self.divergence.check_model(model)
        scores = self.evaluator.scores(model)
        if scores:
            self.folder.log({"event": "validation" if epoch else "floor", "step": self.steps, "epoch": epoch, **scores})
        # The last epoch's rate has cooled, so it is as a rule the best, whatever a few hundred images say.
        validation, is_last = self.evaluator.validation, self.steps == self.sampler.steps
        images = len(validation.samples) if validation and is_last and self.prefers_last else 0
        is_best = self.folder.rank_epoch(epoch, scores, self._agreement(), images)
        state = self.state_dict()
        if model.module is not trained.module:
            state["exported"] = model.module.state_dict()
        self.folder.save(state)  # first, so that a model is never there without a checkpoint
        if is_best and scores:
            # The run's notes have the cost of the student as it began.
            cost: dict[str, Any] = dict(zip(("parameters", "macs"), students.cost(model))) if self._reshaper else {}
            self.folder.export(model, model.module.state_dict(), **cost)
        self._announce(epoch, scores)

    def _announce(self, epoch: int, scores: dict[str, Any] | None) -> None:
        when = f"epoch {epoch}/{self.sampler.epochs}" if epoch else "floor, a head on the frozen model:"
        console.say(f"{when}  {self._summary(scores)}{console.time_text(self.folder.seconds)}")
        self.training_step.meter.restart_clock()

    def _agreement(self) -> float | None:
        """With the teacher, on this epoch's training views."""
        total = sum(steps for steps, _ in self._agreements)
        return sum(steps * agreement for steps, agreement in self._agreements) / total if total else None

    def _summary(self, scores: dict[str, Any] | None) -> str:
        text = "" if self._loss is None else f"loss {self._loss:.3f}  "
        if not scores:
            return text
        if "agreement" in scores:
            return text + "agreement with the teacher {agreement:.2f}  ".format(**scores)
        if "map" in scores:
            return text + "mAP {map:.2f}  F1 {f1:.2f}  val loss {loss:.3f}  ".format(**scores)
        return text + "top-1 {top1:.2f}  top-5 {top5:.2f}  balanced {balanced:.2f}  val loss {loss:.3f}  ".format(
            **scores
        )

    def _equalize(self) -> None:
        ema = self._optimization.ema
        self.training_step.sync.equalize([ema] if ema else [])

    def state_dict(self) -> dict[str, Any]:
        sampler = self.sampler
        return {
            "step": self.steps,
            "epoch_steps": sampler.epoch_steps,
            "batch_size": sampler.batch_size,
            "views_per_decode": sampler.views_per_decode,
            "window_steps": sampler.window_steps,
            "lr": self._optimization.config.lr,
            "epochs": sampler.epochs,
            "view_epochs": list(sampler.data.epochs),
            "first_loss": self.divergence.first_loss,
            "model": self.student.module.state_dict(),
            "response": run_identity.response(self.student),
            "aids": self.training_step.loss.auxiliary_modules().state_dict(),
            **self._optimization.state_dict(),
            **self.evaluator.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["step"] * self.sampler.epoch_steps // state["epoch_steps"]
        self.divergence.first_loss = state.get("first_loss")
        self.training_step.loss.auxiliary_modules().load_state_dict(state["aids"])
        if self._reshaper:
            with self.training_step.rebuilding():
                for module in self._reshaper.run.modules:
                    self._reshaper.restore(module, state["model"])
        self.student.module.load_state_dict(state["model"])
        self._optimization.load_state_dict(state)
