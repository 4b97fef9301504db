"""Choosing a trial's images from a data set. The choice depends on no seed, so that all arms get the same."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from regraft.base.errors import RegraftError, some
from regraft.base.progress import say
from regraft.data.folds import make_folds
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.sources import Splits
from regraft.data.store import PixelStore, build_store
from regraft.studies.trial import Plan, Selection

_THUMBNAIL = 16
_HELD_OUT, _UNSEEN = 0.2, 0.3


class Chosen(NamedTuple):
    images: ImageSet
    identity: str  # from the pixels and labels, so the same on every machine


class Collection:
    """`unseen` has a name, or a list of its spellings, for each class that the semantic split holds back."""

    def __init__(self, splits: Splits, unseen: Sequence[str | list[str]], validate: bool) -> None:
        self._splits, self._validate = splits, validate
        self._listed = {name for entry in unseen for name in ([entry] if isinstance(entry, str) else entry)}
        self._thumbnails, self._unseen = cache(self._read), cache(self._held_back)
        self._parts, self._select = cache(self._divide), cache(self._chosen)

    def source(self, selection: Selection, plan: Plan) -> Chosen:
        """To pretrain on. The same with and without `validate`, so that the encoder need not be trained again."""
        split = "unlabelled" if selection.unlabelled and len(self._splits.get("unlabelled", ())) else "train"
        return self._select(split, False, selection, plan.split, plan.unseen)

    def target(self, selection: Selection, plan: Plan) -> tuple[Chosen, Chosen]:
        """To fit on, and to score on."""
        self._splits["train"].for_classification()
        whole = replace(selection, a_class=0, share=1.0)
        train, scored = (
            self._select(split, self._validate, own, plan.split, plan.unseen)
            for split, own in (("train", selection), ("scored", whole))
        )
        return train, scored

    def _read(self, split: str) -> PixelStore:
        return build_store(self._splits[split], _THUMBNAIL)

    def _divide(self, validate: bool) -> dict[str, PixelStore]:
        """Data without a test split gives up some training images for one. Validating holds out some more."""
        stated = [name for name in ("test", "validation") if name in self._splits and self._splits[name].classes]
        train = self._thumbnails("train")
        for seed in range((not stated) + validate):
            rows, held = make_folds(train, train.images.labels).split(_HELD_OUT, seed)
            train, scored = train.subset(rows), train.subset(held)
        return {"train": train, "scored": scored if validate or not stated else self._thumbnails(stated[0])}

    def _held_back(self, split: str, named: tuple[str, ...]) -> list[str]:
        classes, origin = self._splits["train"].classes, self._splits["train"].origin
        if missing := sorted(set(named) - set(classes)):
            raise RegraftError(f"`unseen` lists {some(missing)}, which {origin} lacks. It has {some(classes)}.")
        listed = [name for name in classes if name in (named or self._listed)]
        is_listed = bool(named) or min(len(listed), len(classes) - len(listed)) >= max(2, len(classes) // 5)
        if split == "semantic" and is_listed:
            return listed
        if split == "semantic":
            say(f"The study lists no unseen classes for {origin}, so they are drawn at random.")
        return _drawn(classes, len(listed) if is_listed else max(2, round(_UNSEEN * len(classes))))

    def _chosen(self, split: str, validate: bool, selection: Selection, by: str, named: tuple[str, ...]) -> Chosen:
        store = self._thumbnails(split) if split == "unlabelled" else self._parts(validate)[split]
        classes, names = list(self._splits["train"].classes), np.array(store.images.class_names(), object)
        if selection.side != "all":
            unseen = self._unseen(by, named)
            classes = [name for name in classes if (name in unseen) == (selection.side == "unseen")]
            if len(classes) < 2:
                raise RegraftError(f"{store.images.origin} leaves too few {selection.side} classes. It needs four.")
        kept = set(_drawn(classes, selection.classes or len(classes))) | ({None} if selection.unlabelled else set())
        order, parts = np.random.default_rng(0).permutation(len(store)), [np.zeros(0, int)]
        for label in np.unique(store.images.labels):
            own = order[store.images.labels[order] == label]
            if names[own[0]] in kept:
                own = own[: None if label == UNLABELLED else selection.a_class or None]
                parts.append(own[: max(1, round(selection.share * len(own)))])
        chosen = store.subset(rows := np.sort(np.concatenate(parts)))
        images = ImageSet.of(chosen.images.origin, chosen.images.items, names[rows]).not_empty()
        return Chosen(images, replace(chosen, images=images).fingerprint())


def _drawn(classes: Sequence[str], count: int) -> list[str]:
    return [classes[place] for place in np.random.default_rng(0).permutation(len(classes))[:count]]
