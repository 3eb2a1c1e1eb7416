"""The training loop, for labels, a cache and a live teacher alike."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from logitcache import console
from logitcache.config.training import TrainerConfig
from logitcache.errors import LogitcacheError
from logitcache.models import students
from logitcache.replay import draws, order
from logitcache.replay.batch import Batch
from logitcache.replay.prefetch import on_device
from logitcache.runtime import processes, signals
from logitcache.runtime.devices import Compute
from logitcache.runtime.ranks import World
from logitcache.training.finishing import Finisher
from logitcache.training.learner import Learner, Targets
from logitcache.training.meter import Meter
from logitcache.training.run_folder import RunFolder
from logitcache.training.schedule import BatchSampler
from logitcache.training.stepper import BatchNorm, Stepper
from logitcache.training.sync import Sync

STARVING = 0.3  # the share of time spent waiting for views that earns a warning
HOPELESS_STEPS = 50  # skipped in a row


def reseed(device: torch.device, *coordinates: int) -> None:
    seed = int(draws.hashed(draws.Stream.TORCH, *coordinates)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


@dataclass
class Trainer:
    config: TrainerConfig
    schedule: BatchSampler
    learner: Learner
    targets: Targets
    stepper: Stepper
    sync: Sync
    finisher: Finisher
    folder: RunFolder
    compute: Compute
    world: World
    step: int = 0

    def __post_init__(self) -> None:
        self.meter = Meter(self.compute.device, self.world, not self.learner.headless)
        self._head = students.head_names(self.learner.student)
        self._trainable = {n: p for n, p in self.learner.student.named_parameters() if p.requires_grad}
        self._frozen: bool | None = None
        self._loss: float | None = None
        self._skipped, self._starving = 0, 0.0

    def run(self) -> None:
        epoch_steps, size = self.schedule.epoch_steps, self.schedule.batch_size
        progress = console.Progress("training", self.schedule.steps * size, self.step * size)
        with signals.deferred() as stop, progress, contextlib.closing(self._batches(stop)) as batches:  # type: ignore[type-var]
            for batch in batches:
                self._learn(batch)
                self.step += 1
                progress.advance(size)
                epoch_ends = self.step % epoch_steps == 0
                if epoch_ends or self.step % self.config.log_every == 0:
                    progress.note = self._log()
                overdue = time.monotonic() - self.folder.saved_at > self.config.checkpoint_seconds
                stopping, overdue = self.world.sum([stop.is_set(), overdue]) > 0
                if epoch_ends and (
                    self.step // epoch_steps % self.config.val_every == 0 or self.step == self.schedule.steps
                ):
                    self._end_epoch(self.step // epoch_steps)
                elif stopping or overdue:
                    self._checkpoint()
                if stopping and self.step < self.schedule.steps:
                    raise KeyboardInterrupt

    def _learn(self, batch: Batch) -> None:
        reseed(self.compute.device, self.config.seed, self.step, self.world.rank)
        self._set_modes()
        self.learner.begin(self.step)
        self.stepper.begin(self.step)
        parts = self.config.grad_accum_steps
        for number in range(parts):
            part = batch.part(order.share(len(batch), number, parts)) if parts > 1 else batch
            teacher = self.targets.answer(part, self.learner.teacher_layers)
            with self.sync.accumulating() if number + 1 < parts else contextlib.nullcontext():
                with self.compute.autocast():
                    loss, logits = self.sync.module(part, teacher)
                # Ranks are averaged, and parts may differ in size: each view must count the same.
                self.stepper.scaler.scale(loss * (len(part) * self.world.size / self.schedule.batch_size)).backward()
            self.meter.add_part(part, loss, logits, teacher.log_probs)
        self.meter.add_step(self.stepper.finish(self.step))
        self.sync.after_step(self.step)

    def _set_modes(self) -> None:
        if self.config.drop_path_ramp:
            students.set_drop_path(self.learner.student, self.step / self.schedule.steps)
        frozen = self.step < self.config.freeze_epochs * self.schedule.epoch_steps
        if frozen == self._frozen and self.learner.student.training:
            return
        self._frozen = frozen
        self.learner.train()
        for name, parameter in self._trainable.items():
            parameter.requires_grad_(not frozen or name in self._head)
        for layer in self.learner.student.modules():
            if isinstance(layer, BatchNorm) and (frozen or self.config.freeze_bn):
                layer.eval()

    def _batches(self, stop: threading.Event) -> Iterator[Batch]:
        windows, largest = self.schedule.windows(self.step, self.world), self.schedule.largest_window(self.world)
        with contextlib.closing(
            self.schedule.material.loader.batches(windows, self.compute.worker_options, largest)
        ) as played:
            batches = on_device(played, self.compute.device)
            while True:
                started = time.monotonic()
                try:
                    batch = next(batches)
                except StopIteration:
                    return
                except LogitcacheError:
                    # Between two steps the state is whole. Other ranks may be mid-step, so they are not asked.
                    if self.world.leads and self.step:
                        self.folder.save(self.state_dict())
                    if stop.is_set():  # the signal reached the workers too
                        raise KeyboardInterrupt from None
                    raise
                self.meter.waited += time.monotonic() - started
                yield batch

    def _log(self) -> str:
        steps, figures = self.meter.steps, self.meter.read()
        epoch = self.step / self.schedule.epoch_steps
        self.folder.log({"event": "train", "step": self.step, "epoch": epoch, "lr": self.stepper.current_lr, **figures})
        self._loss = figures["loss"]
        self._skipped = self._skipped + steps if figures["skipped_steps"] == steps else 0
        if self._skipped >= min(HOPELESS_STEPS, self.schedule.steps) and (self._loss is None or self._skipped > 20):
            raise LogitcacheError(
                f"The last {self._skipped} steps were all skipped: their gradients were not finite. Lower the learning "
                f"rate (lr={self.stepper.lr:.3g}) or use precision=fp32, with a new --output."
            )
        self._watch_loader(steps, figures["data_wait"])
        return f"loss {self._loss:.3f}" if self._loss is not None else ""

    def _watch_loader(self, steps: int, waiting: float) -> None:
        """Warns once, after 100 starved steps in a row."""
        self._starving = self._starving + steps if waiting > STARVING or self._starving < 0 else 0
        if self._starving >= 100:
            self._starving, workers = -float("inf"), self.compute.worker_options.workers
            advice = [f"-j {processes.cores()} (now {workers})"] * (workers < processes.cores())
            if not self.schedule.material.loader.keeps_decoded:
                advice.append(
                    f"--set decoded_mb={self.schedule.material.loader.decoded_bytes() / 1e6 + 1:.0f} if memory allows"
                )
                advice += ["--set views_per_decode=4"] * (self.schedule.views_per_decode == 1)
            console.warn(
                f"The model waits for views {waiting:.0%} of the time. Try {', or '.join(advice) or 'more cores'}."
            )

    def _end_epoch(self, epoch: int) -> None:
        self._settle()
        trained = self.stepper.ema.module if self.stepper.ema else self.learner.student
        module = self.finisher.finished(trained)
        line = f"epoch {epoch}/{self.schedule.epochs}" + (f"  loss {self._loss:.3f}" if self._loss is not None else "")
        if scores := self.finisher.scores(module):
            self.folder.log({"event": "validation", "step": self.step, "epoch": epoch, **asdict(scores)})
            line += f"  top-1 {scores.top1:.2f}  top-5 {scores.top5:.2f}"
            line += f"  balanced {scores.balanced:.2f}  val loss {scores.loss:.3f}"
        if self.folder.rank_epoch(epoch, scores) and scores:
            self.folder.export(module.state_dict())
        self.folder.save(self.state_dict() | ({} if module is trained else {"exported": module.state_dict()}))
        console.say(f"{line}  {console.time_text(self.folder.seconds)}")
        self.meter.reset()

    def _settle(self) -> None:
        self.sync.settle([self.stepper.ema] if self.stepper.ema else [])

    def _checkpoint(self) -> None:
        self._settle()
        self.folder.save(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "epoch_steps": self.schedule.epoch_steps,
            "batch_size": self.schedule.batch_size,
            "lr": self.stepper.lr,
            "epochs": self.schedule.epochs,
            "view_epochs": list(self.schedule.material.epochs),
            "model": self.learner.student.state_dict(),
            "aids": self.learner.aids().state_dict(),
            **self.stepper.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"] * self.schedule.epoch_steps // state["epoch_steps"]
        self.learner.student.load_state_dict(state["model"])
        self.learner.aids().load_state_dict(state["aids"])
        self.stepper.load_state_dict(state)
