"""The one training loop. It knows no objective by name."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor

from regraft.core.budget import Budget
from regraft.core.errors import RegraftError
from regraft.core.processes import broadcast, gather, on_first_process
from regraft.core.progress import progress, say
from regraft.core.run_folder import CHECKPOINTS, RunFolder
from regraft.core.settings import TrainSettings
from regraft.core.threads import core_count, map_ahead
from regraft.networks.augment.views import pinned, sent
from regraft.networks.runtime.device import choose_dtype, cudnn_benchmark, is_out_of_memory
from regraft.networks.runtime.inference import place
from regraft.networks.runtime.kernels import fast_kernels
from regraft.networks.runtime.seeds import seeded
from regraft.train.batches import Batches, CachedViews, LiveViews
from regraft.train.checkpoints import load_checkpoint, save_checkpoint
from regraft.train.interrupts import deferred_interrupts
from regraft.train.launching import Fabric
from regraft.train.objective import Objective
from regraft.train.optimisers import build_optimiser
from regraft.train.schedules import Schedule

History = list[dict[str, float]]
Callback = Callable[[int], dict[str, float]]  # given the number of finished epochs, it returns figures to record
_CHECK_EVERY_STEPS = 100  # reading the loss makes the host wait for the device
_PLAN_EVERY_STEPS = 4


class Loop:
    """Trains an objective. After an interruption, it resumes from the run's checkpoint with the same batches."""

    def __init__(
        self,
        objective: Objective,
        batches: Batches,
        settings: TrainSettings,
        fabric: Fabric,
        run: RunFolder | None = None,
        after_epoch: Callback = lambda epoch: {},
        pinned_batch: bool = True,
        budget: Budget | None = None,
    ) -> None:
        """With a `budget`, the schedule shrinks so that the learning rate has decayed when the time runs out.

        `pinned_batch` means that the user chose the batch size, so it is not split up when memory runs out.
        """
        self.objective = objective
        self.batches = batches
        self.settings = settings
        self.fabric = fabric
        self.run = run
        self.after_epoch = after_epoch
        self.pinned_batch = pinned_batch
        self.budget = budget
        self.schedule = Schedule(settings, len(batches.labels), fabric.world_size)
        self.most_micro_batches = self.schedule.batch_size // fabric.world_size // 2  # BatchNorm needs two images
        self.micro_batches = min(settings.accumulate, self.most_micro_batches)
        device = fabric.device
        self.dtype = choose_dtype(device, settings.precision)
        if device.type == "cuda" and fabric.world_size > 1 and objective.shares_batch_norm:
            convert_sync_batchnorm(objective)
        place(objective, device)
        # Fused optimisers unscale float16 gradients themselves, which rules out clipping them first.
        optimiser = build_optimiser(objective.groups(), settings, device.type != "mps" and self.dtype != torch.float16)
        compiled: Any = torch.compile(objective) if settings.compile else objective
        self.model, self.optimiser = fabric.setup(compiled, optimiser)

        self.step = 0
        self.history: History = []
        self.losses = torch.zeros(2, device=device)  # the sum and count of this epoch's finite losses
        self.seconds = np.zeros(2)  # this epoch's total time, and the part spent waiting for input
        self.step_end_times: deque[float] = deque(maxlen=50)

    def train(self) -> History:
        """Train from the newest checkpoint to the end, and return a row of figures for each epoch."""
        self._restore()
        self.objective.train()
        has_one_shape = isinstance(self.batches, LiveViews | CachedViews)  # a detector's images differ in size
        with cudnn_benchmark(has_one_shape), deferred_interrupts() as stop:
            self._train_steps(stop)
            if not stop.is_set():
                for buffer in self.objective.buffers():  # each process has gathered its own BatchNorm statistics
                    buffer.copy_(gather(buffer[None])[0])
            self._save(keep=2 if stop.is_set() else 1)
        if stop.is_set():
            raise KeyboardInterrupt
        self.objective.zero_grad()
        return self.history

    def _train_steps(self, stop: threading.Event) -> None:
        """Take steps until the schedule ends or `stop` is set."""
        schedule = self.schedule
        threads = 1 if self.fabric.device.type == "cpu" else min(8, core_count())
        prefetched = map_ahead(self._prepare, schedule.batches(self.step, self.fabric.global_rank), threads)
        saved_at = time.monotonic()
        with progress("Training", schedule.steps, self.step) as advance, closing(prefetched):
            while self.step < schedule.steps and not stop.is_set():
                started = time.monotonic()
                views, labels = next(prefetched)()
                fetched = time.monotonic()
                self._step_within_memory(views, labels)
                self.seconds += (time.monotonic() - started, fetched - started)
                self._fit_schedule_to_budget()
                advance(1, schedule.steps)
                if self.step % _CHECK_EVERY_STEPS == 0:
                    self._stop_if_diverged()
                if self.step % schedule.steps_an_epoch == 0 or self.step == schedule.steps:
                    self._end_epoch()
                if time.monotonic() - saved_at >= self.settings.checkpoint_seconds:
                    self._save()
                    saved_at = time.monotonic()

    def _fit_schedule_to_budget(self) -> None:
        """Set the number of steps to what the remaining time allows, at the pace of the latest steps."""
        times = self.step_end_times
        times.append(time.monotonic())
        if self.budget and len(times) > 1 and (self.step % _PLAN_EVERY_STEPS == 0 or len(times) == 2):
            seconds_per_step = (times[-1] - times[0]) / (len(times) - 1)
            affordable = max(0.0, self.budget.left) / max(seconds_per_step, 1e-6)
            self.schedule.steps = broadcast(int(min(self.schedule.most_steps, self.step + affordable)))

    def _prepare(self, batch: tuple[int, np.ndarray]) -> Callable[[], tuple[list[Tensor], Tensor]]:
        epoch, rows = batch
        finish = self.batches.prepare(rows, epoch)
        labels = pinned(self.batches.labels[rows], self.fabric.device)
        return lambda: (finish(), sent(labels, self.fabric.device))

    def _step_within_memory(self, views: list[Tensor], labels: Tensor) -> None:
        while True:
            try:
                return self._step(views, labels)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.pinned_batch or self.fabric.world_size > 1 or self.micro_batches * 2 > self.most_micro_batches:
                    raise RegraftError(
                        f"A batch of {len(labels) // self.micro_batches} does not fit in the memory of "
                        f"{self.fabric.device}. Lower --batch-size or --size, or raise the setting accumulate."
                    ) from None
            self.micro_batches *= 2
            say(f"Out of memory: going on with {len(labels) // self.micro_batches} images at a time.")

    def _step(self, views: list[Tensor], labels: Tensor) -> None:
        fabric = self.fabric
        rate = self.schedule.learning_rate(self.step)
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["lr_factor"]
        self.optimiser.zero_grad()
        total = torch.zeros((), device=fabric.device)
        micro_batches = zip(*(tensor.tensor_split(self.micro_batches) for tensor in (labels, *views)), strict=True)
        with seeded(self.settings.seed, self.step, fabric.global_rank, device=fabric.device):
            for number, (own_labels, *own_views) in enumerate(micro_batches, start=1):
                with fabric.no_backward_sync(self.model, enabled=number < self.micro_batches):
                    with fast_kernels(fabric.device, self.dtype):
                        loss = self.model(own_views, own_labels) * (len(own_labels) / len(labels))
                    fabric.backward(loss)
                total += loss.detach()
        if self.settings.clip_gradients:
            fabric.clip_gradients(
                self.model, self.optimiser, max_norm=self.settings.clip_gradients, error_if_nonfinite=False
            )
        self.optimiser.step()
        self.objective.after_step(self.step / self.schedule.steps)
        self.losses += torch.stack([total.nan_to_num(0, 0, 0), total.isfinite().float()])
        self.step += 1

    def _end_epoch(self) -> None:
        self._stop_if_diverged()
        loss_sum, count = gather(self.losses[None]).sum(dim=0).tolist()
        if not count:
            raise self._divergence()
        epoch = math.ceil(self.step / self.schedule.steps_an_epoch)
        seconds, waiting = self.seconds.tolist()
        row = {"epoch": epoch, "step": self.step, "loss": loss_sum / count}
        row |= {"lr": self.schedule.learning_rate(self.step - 1), "seconds": seconds, "input_seconds": waiting}
        row |= self.after_epoch(epoch)
        self.history.append({name: value for name, value in row.items() if math.isfinite(value)})
        self.losses.zero_()
        self.seconds[:] = 0
        if self.run and self.fabric.is_global_zero:
            self.run.write_metrics(self.history)

    def _stop_if_diverged(self) -> None:
        norms = torch._foreach_norm([parameter.detach() for parameter in self.objective.parameters()])
        if not torch.stack(norms).isfinite().all():
            raise self._divergence()

    def _divergence(self) -> RegraftError:
        kept = f" The last good checkpoint, if any, is in {self.run.path / CHECKPOINTS}." if self.run else ""
        return RegraftError(
            f"Training diverged by step {self.step:,}: its numbers are no longer finite.{kept} "
            "Lower the setting lr, or set precision to float32."
        )

    def _save(self, keep: int = 2) -> None:
        """Only the first process writes. The others hold the same weights, and need not wait."""
        if not (self.run and self.fabric.is_global_zero):
            return
        self._stop_if_diverged()
        state = {
            "step": self.step,
            "steps": self.schedule.steps,
            "objective": self.objective.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.fabric.strategy.precision.state_dict(),
            "history": self.history,
            "losses": self.losses,
            "seconds": self.seconds.tolist(),
            "batch_size": self.schedule.batch_size,
        }
        save_checkpoint(self.run.path / CHECKPOINTS, state, keep)

    def _restore(self) -> None:
        run = self.run
        if run is None:
            return
        state = on_first_process(lambda: load_checkpoint(run.path / CHECKPOINTS))
        if state is None:
            return
        if state["batch_size"] != self.schedule.batch_size:
            raise RegraftError(
                f"Cannot resume {run.path}: its batch of {state['batch_size']} cannot be shared evenly by "
                f"{self.fabric.world_size} processes. Use as many as before."
            )
        self.objective.load_state_dict(state["objective"])
        self.optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.fabric.strategy.precision.load_state_dict(state["scaler"])
        self.step = state["step"]
        self.history = state["history"]
        self.seconds = np.array(state["seconds"])
        self.losses.copy_(state["losses"])
        if self.budget or self.step == state.get("steps"):
            self.schedule.steps = state.get("steps", self.schedule.steps)
        if self.budget:
            self.budget = self.budget.less(sum(row["seconds"] for row in self.history) + self.seconds[0])
        if self.fabric.is_global_zero:
            run.write_metrics(self.history)
        say(f"Resuming at step {self.step:,} of {self.schedule.steps:,}.")
