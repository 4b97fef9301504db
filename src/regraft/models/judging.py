"""A model's guesses beside the truth."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from regraft.base.errors import some
from regraft.base.progress import warn
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.measure.scores import Scores, score
from regraft.models.model import Model, outputs
from regraft.runtime.processes import gather_objects, process_count, rank


@dataclass(frozen=True, eq=False)
class Judged:
    images: ImageSet
    classes: tuple[str, ...]  # the model's
    guesses: np.ndarray
    confidences: np.ndarray
    losses: np.ndarray  # NaN where the model lacks the true class

    @classmethod
    def of_logits(cls, images: ImageSet, classes: tuple[str, ...], logits: Tensor) -> "Judged":
        rows = zip(logits.log_softmax(dim=1).numpy(), images.labels_among(classes), strict=True)
        return cls._of_rows(images, classes, [_summary(*row) for row in rows])

    @classmethod
    def of_model(cls, model: Model, images: ImageSet) -> "Judged":
        """Each image is run once, by one of the processes."""
        labels, own = images.labels_among(model.classes), np.arange(rank(), len(images), process_count())
        results = {
            int(row): output if isinstance(output, str) else _summary(output.log_probabilities, labels[row])
            for row, output in zip(own, outputs(model, images.subset(own)), strict=True)
        }
        everyones = sorted(pair for part in gather_objects(results) for pair in part.items())
        readable = images.without_unreadable({row: result for row, result in everyones if isinstance(result, str)})
        readable.warn_of_skipped()
        return cls._of_rows(readable, model.classes, [result for _, result in everyones if not isinstance(result, str)])

    @classmethod
    def _of_rows(cls, images: ImageSet, classes: tuple[str, ...], rows: list[tuple[int, float, float]]) -> "Judged":
        return cls(images, classes, *map(np.array, zip(*rows, strict=True)))

    def scores(self) -> Scores:
        scores = score([str(name) for name in self.images.class_names()], self.guesses, self.losses, self.classes)
        if scores.unknown_classes:
            warn(f"The model does not know the classes {some(scores.unknown_classes)}. Their images count as wrong.")
        return replace(scores, skipped=tuple(skip._asdict() for skip in self.images.skipped))


def _summary(log_probabilities: np.ndarray, label: int) -> tuple[int, float, float]:
    loss = np.nan if label == UNLABELLED else -float(log_probabilities[label])
    return int(log_probabilities.argmax()), float(np.exp(log_probabilities.max())), loss
