"""Which images and which learning rate each step gets. Both follow from the step alone, so resuming is free."""

import math
from collections.abc import Iterator

import numpy as np

from regraft.core.errors import RegraftError
from regraft.core.settings import TrainSettings


class Schedule:
    """Every batch is full: an epoch leaves out the few images that remain, and the next one shuffles them back in."""

    def __init__(self, settings: TrainSettings, images: int, processes: int = 1) -> None:
        self.settings = settings
        self.images = images
        self.processes = processes
        self.batch_size = min(settings.batch_size, images) // processes * processes
        if self.batch_size < 2 * processes:
            raise RegraftError(
                f"A batch of {min(settings.batch_size, images)} leaves one of the {processes} processes fewer than two "
                "images. Use more images, a larger --batch-size or fewer processes."
            )
        self.steps_an_epoch = images // self.batch_size
        self.steps = self.most_steps = self.steps_an_epoch * settings.epochs  # a time limit lowers `steps`

    def batches(self, first_step: int, rank: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the epoch, and this process's rows, of each step from `first_step` on."""
        first_epoch, skipped = divmod(first_step, self.steps_an_epoch)
        for epoch in range(first_epoch, self.settings.epochs):
            order = np.random.default_rng([self.settings.seed, epoch]).permutation(self.images)
            by_step = order[: self.steps_an_epoch * self.batch_size].reshape(self.steps_an_epoch, self.processes, -1)
            for rows in by_step[skipped if epoch == first_epoch else 0 :, rank]:
                yield epoch, rows

    def learning_rate(self, step: int) -> float:
        settings = self.settings
        peak = settings.lr * (self.batch_size / settings.lr_batch_size if settings.lr_batch_size else 1)
        # A short run keeps a warm-up that was meant for a long one to a fifth of its length.
        warmup = min(round(settings.warmup_epochs * self.steps_an_epoch), self.steps // 5)
        if step < warmup:
            return peak * (settings.warmup_from + (1 - settings.warmup_from) * step / warmup)
        if settings.schedule == "cosine":
            return peak * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2
        if settings.schedule == "step":
            return peak * 0.1 ** sum(step >= round(drop * self.steps) for drop in settings.drops)
        return peak
