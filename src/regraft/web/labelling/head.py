"""The model that learns while a person labels: a ridge head on frozen features, refitted after every change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from regraft.core.text import counted
from regraft.data.folds import sample_by_class
from regraft.features.coverage import representatives
from regraft.features.extraction import tensors
from regraft.features.ridge import USUAL_PENALTY, GroupedRidgeCV
from regraft.networks.heads import standardising_head
from regraft.tasks.statistics.intervals import effective_count, wilson_interval
from regraft.tasks.task import LEAST_IMAGES, LEAST_OF_A_PART
from regraft.tasks.whole_image.classification import Classification
from regraft.web.labelling.session import Snapshot

_MOST_LEARNT = 600  # labels; the time of a refit grows with the cube of their number
_MOST_COMPARED = 1000  # images among which representatives are picked
_MOST_REFERENCES = 500  # labelled images that others are compared with
_ROWS_AT_ONCE = 2000
_EVEN_LABELS = 30  # with this many labels of a class, the head counts as much for it as the model of --model
_PSEUDO_LABELS = 4  # a class with fewer labels is filled up with the images that best fit its name
_SHARE_OF_NAMES = 0.35  # in the scores, if the names have agreed with every label so far
_TAG_THRESHOLD = 0.5
_TAG_DOUBT_MARGIN = 0.35  # wide, as each of an image's many tags is a chance of a false alarm


class Embeddings:
    """A unit vector for each image whose features are ready. Its methods take and give positions in the folder.

    It takes over the memory of the `earlier` embeddings, if there are any: 20,000 images need 150 MB.
    """

    def __init__(self, features: Sequence[np.ndarray], is_ready: np.ndarray, earlier: "Embeddings | None") -> None:
        self.is_ready = is_ready.copy()
        ready = np.flatnonzero(is_ready)
        head = standardising_head(tensors(features, ready[:: 1 + len(ready) // _ROWS_AT_ONCE]), 1)
        self.vectors: torch.Tensor = earlier.vectors if earlier else torch.zeros(len(is_ready), head.width)
        for rows in np.split(ready, range(_ROWS_AT_ONCE, len(ready), _ROWS_AT_ONCE)):
            self.vectors[rows] = head.embed(tensors(features, rows))

    def most_typical(self, images: np.ndarray, labelled: np.ndarray, count: int) -> np.ndarray:
        """Return up to `count` of the images that, together with the labelled ones, best stand for all."""
        images = images[self.is_ready[images]][:_MOST_COMPARED]
        if not len(images):
            return images
        return images[representatives(self.vectors[images], count, self._references(labelled))]

    def similarity(self, others: np.ndarray) -> np.ndarray:
        """Return each image's cosine to the nearest of the `others`, or 0 if none of those is ready."""
        references = self._references(others)
        if not len(references):
            return np.zeros(len(self.vectors))
        return torch.cat([(part @ references.T).amax(dim=1) for part in self.vectors.split(_ROWS_AT_ONCE)]).numpy()

    def _references(self, images: np.ndarray) -> torch.Tensor:
        images = images[self.is_ready[images]]
        return self.vectors[images[:: 1 + len(images) // _MOST_REFERENCES]]


class Accuracy(NamedTuple):
    """How the offered answers do on the random images, with a 95% interval. For tags it is the mean Jaccard index."""

    value: float
    low: float
    high: float
    images: int
    commonest_share: float  # what always giving the commonest answer would get exactly right


class Answers(NamedTuple):
    """What the model of --model says."""

    classes: Sequence[str]
    scores: np.ndarray  # (images, classes), from 0 to 1
    is_new: np.ndarray  # (images,): it has been asked, and does not recognise the image as one that it learnt from


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictions:
    """The model's view of every image. A labelled image's scores come from a fit without it and its copies."""

    classes: list[str]
    is_known: np.ndarray  # (images,)
    chosen: np.ndarray  # (images, classes): the class or tags that it proposes
    margins: np.ndarray  # (images, classes): how far each score is above what it takes to be chosen
    certainty: np.ndarray  # (images,): the margin of the closest decision
    doubt: np.ndarray  # (images,): positive where the other labels point to another answer than an image's own
    is_suspect: np.ndarray  # (images,): its label is probably wrong
    by_name: list[str]  # the classes that it knows mostly by their names
    accuracy: Accuracy | None
    no_figure: str  # why there is no accuracy

    def labels_of(self, image: int) -> list[str] | None:
        return [self.classes[column] for column in np.flatnonzero(self.chosen[image])] if self.is_known[image] else None


def refit(
    snapshot: Snapshot,
    embeddings: Embeddings,
    groups: np.ndarray,
    is_tags: bool,
    answers: Answers | None = None,
    by_name: np.ndarray | None = None,
) -> Predictions | None:
    """Return predictions from the labels so far, or None if there are too few.

    `groups` numbers the copies. `by_name` holds the (images, classes) probabilities that the classes' names give.
    """
    columns = {name: column for column, name in enumerate(snapshot.classes)}
    targets = np.zeros((len(groups), len(columns)), bool)
    for image, names in snapshot.labels.items():
        for name in names:
            targets[image, columns[name]] = True
    is_rejected = np.zeros_like(targets)
    for name, images in snapshot.rejected.items():
        if name in columns:
            is_rejected[images, columns[name]] = True
    is_rejected[snapshot.is_labelled] = False
    is_usable = snapshot.is_labelled & embeddings.is_ready
    training = np.flatnonzero(is_usable & ~np.isin(groups, groups[snapshot.is_held_out & snapshot.is_labelled]))
    counts = targets[training].sum(axis=0)

    scores = np.zeros(targets.shape, np.float32)
    doubt, is_suspect = np.zeros(len(groups)), np.zeros(len(groups), bool)
    is_possible = counts > 0
    has_head = len(training) > 1 and is_possible.sum() >= (1 if is_tags else 2)
    if has_head:
        scores = _ridge_scores(embeddings.vectors, targets, training, groups, is_tags)
        # The model of --model has no say here, as it may have learnt the wrong labels.
        own = np.ix_(training, is_possible)
        doubt[training], is_suspect[training] = _doubts(scores[own], targets[own], is_tags)
    guessed = np.zeros_like(targets)
    if by_name is not None:
        trust = _trust(by_name[training], targets[training])
        is_free = embeddings.is_ready & ~snapshot.is_labelled & ~snapshot.is_skipped
        is_free &= ~np.isin(groups, groups[snapshot.is_held_out])
        guessed = _pseudo_labels(by_name * is_free[:, None], is_rejected, round(trust * _PSEUDO_LABELS) - counts)
        is_possible |= guessed.any(axis=0)
        has_head = is_possible.sum() >= 2
        if has_head and guessed.any():
            rows = np.union1d(training, np.flatnonzero(guessed.any(axis=1)))
            scores = _ridge_scores(embeddings.vectors, targets | guessed, rows, groups, is_tags)
        scores = np.where(doubt[:, None] > 0, scores, scores + trust * _SHARE_OF_NAMES * (by_name - scores))
    if not has_head and (answers is None or not columns):
        return None
    if answers is not None:
        given = np.zeros_like(scores)
        shares = np.zeros(len(columns), np.float32)
        for name, own in zip(answers.classes, answers.scores.T, strict=True):
            column = columns.get(snapshot.renamed.get(name, name))
            if column is not None:
                given[:, column] += own
                shares[column] = _EVEN_LABELS / (_EVEN_LABELS + counts[column]) if has_head else 1
        scores = np.where(doubt[:, None] > 0, scores, shares * given + (1 - shares) * scores)
        is_possible |= shares > 0
    scores[:, ~is_possible] = -1

    checks = np.flatnonzero(is_usable & snapshot.is_validation)
    no_figure = ""
    if answers is not None and not answers.is_new[checks].all():
        no_figure = "There is no figure, as the model of --model may have learnt from the random images."
    elif (needed := LEAST_IMAGES - len(np.unique(groups[checks]))) > 0:
        no_figure = f"Answer {counted(needed, 'more random image')} for a first figure."
    accuracy = None if no_figure else _accuracy(_margins(scores[checks], is_tags) > 0, targets[checks], groups[checks])

    margins = _margins(np.where(is_rejected, -1, scores), is_tags)
    certainty = np.abs(margins).min(axis=1)
    certainty[is_rejected.any(axis=1)] = 0  # the model has been wrong about it once
    return Predictions(
        classes=snapshot.classes,
        is_known=embeddings.is_ready,
        chosen=margins > 0,
        margins=margins,
        certainty=certainty,
        doubt=doubt,
        is_suspect=is_suspect,
        by_name=[name for name, column in columns.items() if guessed[:, column].any()],
        accuracy=accuracy,
        no_figure=no_figure,
    )


def _trust(by_name: np.ndarray, targets: np.ndarray) -> float:
    """Return how far above chance the names have foretold the labels, from 0 to 1. Without labels it is 1."""
    is_read, chance = by_name.any(axis=1), 1 / by_name.shape[1]
    right = by_name[is_read].argmax(axis=1) == targets[is_read].argmax(axis=1)
    return max(0.0, ((right.sum() + 1) / (len(right) + 1) - chance) / (1 - chance))


def _pseudo_labels(by_name: np.ndarray, is_rejected: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return (images, classes) marks on the `wanted` number of images that best fit each class's name."""
    margins, guessed = np.where(is_rejected, 0, _margins(by_name, is_tags=False)), np.zeros_like(is_rejected)
    for column in np.flatnonzero(wanted > 0):
        guessed[np.argsort(-margins[:, column])[: wanted[column]], column] = True
    return guessed & (margins > 0)


def _ridge_scores(
    vectors: torch.Tensor, targets: np.ndarray, training: np.ndarray, groups: np.ndarray, is_tags: bool
) -> np.ndarray:
    """Return (images, classes) scores of a head that is fitted on the training images, or on a sample of many."""
    counts = targets[training].sum(axis=0)
    rarest_label = np.where(targets[training], counts, len(training) + 1).argmin(axis=1)
    sample = sample_by_class(rarest_label, _MOST_LEARNT, least_a_class=1)
    rows, strata = training[sample], rarest_label[sample]
    # Offers are accepted a class at a time, so the sizes of the classes say little about the folder.
    weights = np.ones(len(rows)) if is_tags else 1 / np.bincount(strata)[strata]
    folds = np.unique(groups[rows], return_inverse=True)[1]
    ridge = GroupedRidgeCV(torch.from_numpy(targets[rows]), folds, torch.from_numpy(weights / weights.mean()).float())
    fit = ridge.fit(vectors[rows], [USUAL_PENALTY])
    scores = torch.addmm(fit.bias, vectors, fit.weight.T)
    scores[rows] = fit.out_of_fold
    return scores.numpy()


def _doubts(scores: np.ndarray, targets: np.ndarray, is_tags: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return how far out-of-fold scores speak against each image's labels, and whether those are probably wrong.

    A class or tag with only a few images cannot be learnt from the others, so it is not judged.
    """
    margins, is_judged = _margins(scores, is_tags), targets.sum(axis=0) >= LEAST_OF_A_PART
    against = np.where(targets, -margins, margins if is_tags else 0)
    doubt = np.where(is_judged, against, 0).max(axis=1)
    if is_tags:
        return doubt, doubt > _TAG_DOUBT_MARGIN
    task = Classification(("",) * targets.shape[1])  # so that the page suspects what the report of `fit` does
    suspects = [row for row, _ in task.doubts(torch.from_numpy(scores), torch.from_numpy(targets).byte())]
    return doubt, (doubt > 0) & np.isin(np.arange(len(doubt)), suspects)


def _margins(scores: np.ndarray, is_tags: bool) -> np.ndarray:
    """Return each tag's lead over the threshold, or each class's lead over its best rival."""
    if is_tags or scores.shape[1] < 2:
        return scores - _TAG_THRESHOLD
    second, best = np.partition(scores, -2, axis=1)[:, -2:].T
    return scores - np.where(scores == best[:, None], second[:, None], best[:, None])


def _accuracy(chosen: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> Accuracy:
    either, both = (chosen | targets).sum(axis=1), (chosen & targets).sum(axis=1)
    value = float(np.where(either > 0, both / either.clip(min=1), 1).mean())
    low, high = wilson_interval(value, effective_count(groups))
    commonest = np.unique(targets, axis=0, return_counts=True)[1].max()
    return Accuracy(
        value=value, low=low, high=high, images=len(targets), commonest_share=float(commonest / len(targets))
    )
