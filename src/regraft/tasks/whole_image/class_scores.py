"""The metrics of a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from regraft.core.text import counted, percent
from regraft.tasks.task import Figure, TaskScores, parts_of_mean, with_interval
from regraft.tasks.whole_image.task import mostly_missed

_UNEQUAL = 2  # classes are unequal if the largest has this many times the images of the smallest


@dataclass(frozen=True)
class Scores(TaskScores):
    """A classifier's metrics. Accuracies run from 0 to 1, and intervals are at 95%.

    `balanced_accuracy` is the mean of the classes' own accuracies. `loss` is the cross-entropy over the images whose
    class the model knows.
    """

    accuracy: float
    interval: tuple[float, float]
    balanced_accuracy: float
    loss: float
    per_class: dict[str, dict[str, Any]]  # images, accuracy and precision; None where there is nothing to count
    unknown_classes: tuple[str, ...] = ()  # their images count as wrong
    skipped: tuple[dict[str, str], ...] = ()  # the file and the reason of each
    balanced_interval: tuple[float, float] | None = None

    def __str__(self) -> str:
        return dict(self.figures())["accuracy"]

    @property
    def has_unequal_classes(self) -> bool:
        sizes = [own["images"] for own in self.per_class.values() if own["images"]]
        return max(sizes) >= _UNEQUAL * min(sizes)

    def all_figures(self) -> list[Figure]:
        images = counted(self.images, "image")
        plain = Figure("accuracy", with_interval(percent, self.accuracy, self.interval, images))
        text = with_interval(percent, self.balanced_accuracy, self.balanced_interval, images)
        balanced = Figure("balanced accuracy", text, parts_of_mean(self.per_class))
        loss = Figure("loss", f"{self.loss:.3f}")
        return [balanced, plain, loss] if self.has_unequal_classes else [plain, balanced, loss]

    def summary(self, split: str = "") -> list[str]:
        lines = super().summary(split)
        if self.has_unequal_classes and not self.lacking():
            lines[0] += ". The classes differ in size, and this figure counts each alike."
        return lines[: 1 + self.has_unequal_classes] if split else lines

    def loss_against(self, reference: Self) -> float:
        """With unequal classes, neither accuracy may fall."""
        balanced = reference.balanced_accuracy - self.balanced_accuracy if self.has_unequal_classes else -1.0
        return max(reference.accuracy - self.accuracy, balanced)

    def all_caveats(self) -> list[str]:
        scored = {name: own for name, own in self.per_class.items() if own["images"]}
        caveats = mostly_missed(self.per_class, "accuracy")
        commonest = max(scored, key=lambda name: scored[name]["images"])
        share = scored[commonest]["images"] / self.images
        if len(scored) > 1 and share >= self.interval[0]:
            caveats.append(
                f"Always giving the commonest answer, '{commonest}', would get {share:.1%} right, "
                f"which is {'as good or better' if share >= self.accuracy else 'about as good'}."
            )
        return caveats

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        return ("class", "images", "accuracy", "precision"), [
            (name, *self.cells(name, own, "accuracy", "precision")) for name, own in self.per_class.items()
        ]


@dataclass(frozen=True)
class ThresholdedScores(Scores):
    """A classifier's metrics, with the shares of the other classes and of the normal one that it flags."""

    recall: float | None = None
    false_alarms: float | None = None

    def summary(self, split: str = "") -> list[str]:
        shares = {"recall": (self.recall, "defect"), "false alarms": (self.false_alarms, "normal image")}
        line = ", ".join(
            f"{name}: {self.stated(percent(share), {part: self.images})}"  # `images_needed` knows the parts' sizes
            for name, (share, part) in shares.items()
            if share is not None
        )
        return super().summary(split) + ([] if self.lacking() else [f"{split} {line}".strip().capitalize()])
