"""Selecting a trial's images from a data set. No trial's seed affects this, so all arms get the same images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from regraft.core.cache import fingerprint
from regraft.core.errors import RegraftError, some
from regraft.core.progress import say
from regraft.core.text import counted
from regraft.data.copies import signatures
from regraft.data.copies.duplicates import joint_groups
from regraft.data.folds import make_folds
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.sources import Splits
from regraft.data.store import PixelStore, build_store
from regraft.research.studies.trial_settings import Plan, SubsetSettings

_FINGERPRINT_SIDE = 16  # stored encoders and results are named after thumbnails of this size, so it cannot change
_HELD_OUT_SHARE = 0.2
_UNSEEN_SHARE = 0.3


class Subset(NamedTuple):
    images: ImageSet
    fingerprint: str  # of the pixels and labels, so it is the same on every machine

    def plus_unlabelled(self, other: "Subset") -> "Subset":
        """Return these images, followed by the other ones without their labels."""
        own, added = self.images, other.images
        names = [*own.class_names(), *[None] * len(added)]
        images = ImageSet.of(f"{own.origin} and {added.origin}", [*own.items, *added.items], names)
        return Subset(images, fingerprint(self.fingerprint, other.fingerprint))


class _ClassSplit(NamedTuple):
    """How the classes are divided into seen and unseen ones."""

    method: str
    unseen: tuple[str, ...]


class DataSet:
    """One data set, from which trials take subsets.

    `unseen` lists the classes that the semantic split keeps out of pretraining, each by a name or by a list of its
    spellings. With `validate`, held-out training images take the place of the test images. With `is_benchmark`, the
    whole test split is scored, as in the papers. Otherwise, copies of training and unlabelled images are left out.
    """

    def __init__(self, splits: Splits, unseen: Sequence[str | list[str]], validate: bool, is_benchmark: bool) -> None:
        self._splits = splits
        self._is_benchmark = is_benchmark
        self._validate = validate
        self._unseen_names = {name for entry in unseen for name in ([entry] if isinstance(entry, str) else entry)}
        # Many trials ask for the same images.
        self._thumbnails = cache(self._read_thumbnails)
        self._unseen_classes = cache(self._find_unseen_classes)
        self._train_and_scored = cache(self._hold_out)
        self._subset = cache(self._select)

    def source(self, settings: SubsetSettings, plan: Plan) -> Subset:
        """Return the images to pretrain on. `validate` does not change them, so no encoder is trained twice."""
        split = "unlabelled" if settings.unlabelled and len(self._splits.get("unlabelled", ())) else "train"
        return self._subset(split, 0, settings, _ClassSplit(plan.split, plan.unseen))

    def target(self, settings: SubsetSettings, plan: Plan, for_sweep: bool = False) -> tuple[Subset, Subset]:
        """Return the images to fit on and those to score on.

        For a sweep, both come from the training split, less any part of it that the study itself is scored on.
        """
        self._splits["train"].for_classification()  # this refuses data without enough labels
        depth = self._validate + for_sweep
        class_split = _ClassSplit(plan.split, plan.unseen)
        every_image = replace(settings, a_class=0, share=1.0)
        train = self._subset("train", depth, settings, class_split)
        scored = self._subset("scored", depth, every_image, class_split)
        return train, scored

    def _read_thumbnails(self, split: str) -> PixelStore:
        return build_store(self._splits[split], _FINGERPRINT_SIDE)

    def _hold_out(self, depth: int) -> dict[str, PixelStore]:
        """Return the `train` and `scored` images, after holding out validation images `depth` times over.

        Data without a test or validation split first gives up some training images to make one.
        """
        scorable = [name for name in ("test", "validation") if name in self._splits and self._splits[name].classes]
        train = self._thumbnails("train")
        if scorable and not depth:
            scored = self._thumbnails(scorable[0])
            return {"train": train, "scored": scored if self._is_benchmark else self._without_copies(scored)}
        folds = make_folds(_for_finding_copies(train), train.images.labels)
        for seed in range(depth if scorable else depth + 1):
            kept, held_out = folds.split(_HELD_OUT_SHARE, seed)
            scored = train.subset(held_out)
            train = train.subset(kept)
            folds = folds.subset(kept)
        return {"train": train, "scored": scored}

    def _without_copies(self, scored: PixelStore) -> PixelStore:
        """Return the images that share no photo and no group with a training image or an unlabelled one."""
        learnt = [self._thumbnails(name) for name in ("train", "unlabelled") if len(self._splits.get(name, ()))]
        *learnt_groups, groups = joint_groups(*map(_for_finding_copies, [*learnt, scored]))
        rows = np.flatnonzero(~np.isin(groups, np.concatenate(learnt_groups)))
        origin = scored.images.origin
        if not len(rows):
            raise RegraftError(
                f"Every image of {origin} is a copy of one that the study learns from. "
                "Put other images there, or give --validate to score on held-out training images."
            )
        if copies := len(scored) - len(rows):
            say(f"Left out {counted(copies, 'image')} of {origin}, as the study learns from a copy of each.")
        return scored.subset(rows)

    def _find_unseen_classes(self, class_split: _ClassSplit) -> list[str]:
        train = self._splits["train"]
        classes = train.classes
        missing = sorted(set(class_split.unseen) - set(classes))
        if missing:
            raise RegraftError(f"`unseen` lists {some(missing)}, which {train.origin} lacks. It has {some(classes)}.")
        listed = [name for name in classes if name in (class_split.unseen or self._unseen_names)]
        # A user's own data may share a few class names with the data set that it stands in for.
        smaller_side = min(len(listed), len(classes) - len(listed))
        list_applies = bool(class_split.unseen) or smaller_side >= max(2, len(classes) // 5)
        if class_split.method == "semantic":
            if list_applies:
                return listed
            say(f"The study lists no unseen classes for {train.origin}, so they are drawn at random.")
        return _random_classes(classes, len(listed) if list_applies else max(2, round(_UNSEEN_SHARE * len(classes))))

    def _select(self, split: str, depth: int, settings: SubsetSettings, class_split: _ClassSplit) -> Subset:
        store = self._thumbnails(split) if split == "unlabelled" else self._train_and_scored(depth)[split]
        classes = list(self._splits["train"].classes)
        if settings.side != "all":
            unseen = self._unseen_classes(class_split)
            classes = [name for name in classes if (name in unseen) == (settings.side == "unseen")]
            if len(classes) < 2:
                raise RegraftError(f"{store.images.origin} leaves too few {settings.side} classes. It needs four.")
        rows = _sample_rows(store.images, _random_classes(classes, settings.classes or len(classes)), settings)
        selected = store.subset(rows)
        # Built anew, so that the classes that were left out are no longer counted among its classes.
        images = ImageSet.of(selected.images.origin, selected.images.items, selected.images.class_names()).not_empty()
        return Subset(images, replace(selected, images=images).fingerprint())


def _for_finding_copies(store: PixelStore) -> PixelStore:
    """Return the larger thumbnails that the search for copies needs, which the cache keeps for later runs.

    The digests stay those of the small ones: their order decides which images are held out, and so names stored work.
    """
    larger = build_store(replace(store.images, skipped=()), signatures.SIDE, store.scale)
    return replace(larger, digests=store.digests)


def _sample_rows(images: ImageSet, classes: Sequence[str], settings: SubsetSettings) -> np.ndarray:
    """Return sorted rows of those classes, as many of each as the settings ask for."""
    shuffled = np.random.default_rng(0).permutation(len(images))
    parts = [np.zeros(0, int)]
    for label in np.unique(images.labels):
        rows = shuffled[images.labels[shuffled] == label]
        if label == UNLABELLED:
            is_wanted = settings.unlabelled
        else:
            is_wanted = images.classes[label] in classes
            rows = rows[: settings.a_class or None]
        if is_wanted:
            parts.append(rows[: max(1, round(settings.share * len(rows)))])
    return np.sort(np.concatenate(parts))


def _random_classes(classes: Sequence[str], count: int) -> list[str]:
    return [classes[index] for index in np.random.default_rng(0).permutation(len(classes))[:count]]
