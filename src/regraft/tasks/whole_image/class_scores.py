"""The metrics of a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from regraft.core.text import percent
from regraft.tasks.task import TaskScores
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
        return self._with_interval(self.accuracy, self.interval)

    @property
    def has_unequal_classes(self) -> bool:
        sizes = [own["images"] for own in self.per_class.values() if own["images"]]
        return max(sizes) >= _UNEQUAL * min(sizes)

    def figures(self) -> list[tuple[str, str]]:
        plain = ("accuracy", str(self))
        balanced = ("balanced accuracy", self._with_interval(self.balanced_accuracy, self.balanced_interval))
        return [*([balanced, plain] if self.has_unequal_classes else [plain, balanced]), ("loss", f"{self.loss:.3f}")]

    def summary(self, split: str = "") -> list[str]:
        lines = super().summary(split)
        if self.has_unequal_classes:
            lines[0] += ". The classes differ in size, and this figure counts each alike."
        return lines[: 1 + self.has_unequal_classes] if split else lines

    def loss_against(self, reference: Self) -> float:
        """With unequal classes, neither accuracy may fall."""
        balanced = reference.balanced_accuracy - self.balanced_accuracy if self.has_unequal_classes else -1.0
        return max(reference.accuracy - self.accuracy, balanced)

    def caveats(self) -> list[str]:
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
            (name, own["images"], percent(own["accuracy"]), percent(own["precision"]))
            for name, own in self.per_class.items()
        ]

    def _with_interval(self, share: float, interval: tuple[float, float] | None) -> str:
        span = f"95% interval {interval[0]:.1%} to {interval[1]:.1%}, " if interval else ""
        return f"{share:.1%} ({span}{self.images:,} images)"


@dataclass(frozen=True)
class ThresholdedScores(Scores):
    """A classifier's metrics, with the shares of the other classes and of the normal one that it flags."""

    recall: float | None = None
    false_alarms: float | None = None

    def summary(self, split: str = "") -> list[str]:
        shares = {"recall": self.recall, "false alarms": self.false_alarms}
        line = ", ".join(f"{name}: {share:.1%}" for name, share in shares.items() if share is not None)
        return [*super().summary(split), f"{split} {line}".strip().capitalize()]
