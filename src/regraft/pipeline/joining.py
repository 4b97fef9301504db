"""The training set of an update: which old images stay, and which new ones are additions or corrections."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from regraft.core.errors import RegraftError, some, unknown
from regraft.data.image_set import ImageSet
from regraft.data.images.items import LearntItem
from regraft.data.learnt import Learnt, with_known_digests
from regraft.data.names import known_spellings
from regraft.data.store import build_store
from regraft.tasks.changes import Changes, Correction
from regraft.tasks.entry import OneLabelEntry
from regraft.tasks.fitted_model import FittedModel


class Joined(NamedTuple):
    images: ImageSet
    changes: Changes
    corrected: Sequence[int] = ()  # the rows of the learnt images whose labels were wrong


def joined_images(
    entry: OneLabelEntry, old: FittedModel[Any, Any], learnt: Learnt, new: ImageSet | None, drop: Sequence[str]
) -> Joined:
    """Return the old images that are neither dropped nor given again, followed by the new ones."""
    labelled = learnt.images.labelled()
    known = entry.class_counts(labelled)
    dropped = _dropped(drop, known)
    kept = entry.labels.without(labelled, dropped) if dropped else labelled
    alarm = old.task_definition.alarm
    normal = alarm.normal if alarm else None
    new = None if new is None else entry.for_updating(new, [*known], normal)
    given = entry.class_counts(new) if new else {}
    if normal in dropped and normal not in given:
        raise RegraftError(f"'{normal}' is the normal class. To replace its images, name new ones beside --drop.")
    if new and (both := [name for name in dropped if name in given and name != normal]):
        raise RegraftError(f"--drop forgets {some(both)}, and {new.origin} teaches it. Leave it out of one of them.")
    if not (new or kept):
        raise RegraftError("--drop leaves nothing to learn from. Keep some of the classes.")
    changes = Changes(
        added=0,
        known=0,
        forgotten=len(labelled) - len(kept),
        corrections=(),
        new_classes=tuple(name for name in given if name not in known),
        dropped_classes=dropped,
    )
    if new is None:
        return Joined(replace(kept, origin=f"{old.path or 'the model'}"), changes)
    new_store = build_store(new, learnt.side, old.scale)
    if not kept:
        return Joined(new_store.images, replace(changes, added=len(new_store)))

    old_store = build_store(kept, learnt.side, old.scale)
    successors, new = entry.successors(old_store, with_known_digests(new_store, old_store)), new_store.images
    items: list[Any] = list(new.items)
    before, after, text = kept.class_names(), new.class_names(), old.task_definition.label_text
    wrong, corrections = [], {}
    for row in np.flatnonzero(successors >= 0).tolist():
        item, place = cast(LearntItem, kept.items[row]), int(successors[row])
        # A correction often comes in a class folder, which says neither whose image it is nor how it was picked.
        said = {"group": item.group or item.clip, "picked": item.picked}
        lost = {name: value for name, value in said.items() if getattr(items[place], name, None) == ""}
        items[place] = replace(items[place], **lost)
        if before[row] != after[place]:
            corrections[place] = Correction(item.name, text(before[row] or ""), text(after[place] or ""))
            wrong.append(row)
    added = np.setdiff1d(np.arange(len(new)), successors)
    had_groups = 2 * sum(bool(item.group) for item in kept.items) > len(kept)
    if len(added) and had_groups and not any(item.group for item in new.items):
        raise RegraftError(
            f"The model's images have groups, and those in {new.origin} have none, so images of one patient or part "
            "could score each other. Give them a table with a column of groups, and name it with --group-column."
        )
    parts = [kept.subset(np.flatnonzero(successors < 0)), replace(new, items=items)]
    repeated = len(new) - len(added) - len(corrections)
    return Joined(
        replace(ImageSet.joined(parts, new.origin), has_semicolons=False, masks=new.masks),
        replace(changes, added=len(added), known=repeated, corrections=tuple(corrections.values())),
        learnt.rows_of(old_store)[wrong].tolist(),
    )


def _dropped(drop: Sequence[str], known: Iterable[str]) -> tuple[str, ...]:
    """Return the names as the model spells them, or stop at one that it does not know."""
    spellings = known_spellings(drop, known := list(known))
    if drop and not known:
        raise RegraftError("A model of a number has no classes. Leave --drop out.")
    for name in drop:
        if name not in spellings:
            raise unknown("class for --drop called", name, known)
    return tuple(dict.fromkeys(spellings.values()))
