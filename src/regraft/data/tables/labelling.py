"""What the columns of a label table mean: the label, the group, the split, and whatever would change the label."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from regraft.core.errors import RegraftError, quoted, some, unknown
from regraft.data.images.items import RANDOM, TYPICAL
from regraft.data.split_names import split_in, split_named, words_of
from regraft.data.tables.columns import (
    ONE_HOT_TABLE,
    Columns,
    Table,
    UnclearColumnsError,
    column_key,
    columns_called,
    is_prediction_table,
)
from regraft.data.tables.label_cells import NO_TAGS, label_text, mark_in
from regraft.data.tables.label_values import Labels, column_labels, one_hot_labels

_SPLIT_COLUMNS = {"split", "splits", "datasplit", "splitname", "traintest", "traintestsplit", "partition"}
_LIKELY_SPLIT_COLUMNS = {"set", "subset", "dataset", "phase", "usage", "use", "mode", "fold"}
_MOST_SPLIT_VALUES = 10
_NO_SPLIT = {"", "unassigned", "default"}
_FOLD_COLUMN = re.compile(r"(k|cv)?folds?(id|number)?")
_CANCELLED = {"wascancelled", "cancelled", "canceled", "skipped"}
# Columns that give way to any other as the label: row numbers and Label Studio's bookkeeping.
_NOT_LABELS = {"", "unnamed:0", "index", "id", "imageid", *_CANCELLED}
_NOT_LABELS |= {"annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"}
_NEVER_CLASSES = {"confidence", "verified"}  # among columns of marks, these speak of the others
_REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks", "width", "height", "date"}
_CAPTIONS = {"text", "caption", "prompt"}  # in Hugging Face's metadata files
# Names of columns in which a no, or a yes, speaks against the label of its row; and words that do so in any column.
_AFFIRMING = re.compile(
    r"(is|label|tag)?(conf(idence)?(score|level)?|prob(ability)?|certain(ty)?|sure|presen(t|ce)|verified|confirmed"
    r"|exists|correct|approved|accepted|keep|included?|usable)"
)
_DENYING = re.compile(
    r"(is)?(absent|negat(ive|ed)|uncertain|unsure|doubtful|ambiguous|wrong|incorrect|rejected|excluded?|ignored?"
    r"|deleted|discard(ed)?)"
)
_DOUBTS = {"uncertain", "unsure", "not sure", "doubtful", "rejected"}
_ANSWERS = dict.fromkeys(("y", "x", "present", "pos", "positive"), 1)
_ANSWERS |= dict.fromkeys(("n", "absent", "neg", "negative", "low"), 0)
_BOXES = ["xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "xtl ytl xbr ybr", "left top right bottom", "bbox"]
_BOXES += [
    f"{place} {size}"
    for place in ("x y", "x1 y1", "xmin ymin", "left top", "cx cy", "xc yc", "xcenter ycenter", "centerx centery")
    for size in ("w h", "width height")
]


class RegionsOnlyError(RegraftError):
    """A table or an export holds boxes or outlines, and no label of a whole image."""


@dataclass(frozen=True)
class Labelling:
    """What a table says of each of its rows. An empty text means that it says nothing."""

    labels: list[str]
    groups: list[str]
    splits: list[str]
    picks: list[str]  # RANDOM or TYPICAL, as `suggest` marks its rows
    columns_used: str = "images only"  # in words, for the user
    unused: tuple[str, ...] = ()
    are_cells: bool = False  # as in `Labels`


def without_labels(table: Table) -> Labelling:
    """Return the labelling for work that wants only a table's images."""
    nothing = [""] * len(table.row_numbers)
    return Labelling(nothing, nothing, nothing, nothing)


def read_labelling(table: Table, image: int, columns: Columns, labels_optional: bool = False) -> Labelling:
    """Return each row's label, group and split. `image` is the position of the column of images.

    With `labels_optional`, a table without a usual label column is unlabelled, and no other column is guessed.
    """
    header, empty = table.header, [""] * len(table.row_numbers)
    group = columns_called(header, columns.group)
    if columns.group is not None and len(group) != 1:
        raise unknown(f"single column of {table.origin} called", columns.group, header)
    is_roboflow = table.origin.endswith(ONE_HOT_TABLE) and columns.label is None  # its classes may have any name
    if not is_roboflow and not (image in table.bulky and columns.label):
        _refuse_boxes(table, "name the label with --label-column" if image in table.bulky else "delete these columns")
    if is_prediction_table(header) and not columns.several_labels:  # a class may be called `[1]` or `a;b`
        table = replace(table, class_names={"label": ()})
    named = [] if is_roboflow else [i for i in columns.label_candidates(header) if i != image]
    others = [i for i in range(len(header)) if i not in (image, *named, *group, *table.bulky)]
    split, splits = ([], empty) if is_roboflow else _stated_splits(table, others, has_label=bool(named))
    ways = {i: [text.casefold() for text in table.texts(i)] for i in others if column_key(header[i]) == "picked"}
    picked = [i for i, own in ways.items() if {RANDOM, TYPICAL} & set(own)][:1]
    others = [i for i in others if i not in (*split, *picked)]

    if columns.label is None and len(named) == 1 and len(others) > 1 and _is_one_of_each(table, [*named, *others]):
        named, others = [], sorted([*named, *others])  # one of the classes is called `target` or `label`
    label = named
    if not named and columns.label is None:
        label = [i for i in others if header[i]] if is_roboflow else _unnamed_labels(table, others, labels_optional)
    is_one_hot = bool(label) and not named and (is_roboflow or len(label) > 1)
    if is_one_hot:
        marks = list(zip(*map(table.column, label), strict=True))
        labels = one_hot_labels(table, [header[i] for i in label], marks, columns.several_labels)
    elif len(label) == 1:
        labels = column_labels(table, label[0], columns)
    elif not label and labels_optional and columns.label is None and not table.class_names:
        labels = Labels(empty, are_cells=False)
    else:
        raise UnclearColumnsError(table.origin, header)
    texts = _without_unlabelled(table, labels.texts, splits, [i for i in others if i not in label])
    if not is_prediction_table(header):
        suspects = [i for i in others if i not in label and column_key(header[i]) not in _NOT_LABELS]
        rows_by_image = defaultdict(list)
        for row, name in enumerate(table.texts(image) if columns.several_labels and image not in table.bulky else ()):
            rows_by_image[name].append(row)
        repeats = [rows for name, rows in rows_by_image.items() if name and len({texts[row] for row in rows}) > 1]
        for i in suspects + (named if repeats else []):
            _refuse_denials(table, i, texts, repeats)

    roles = {"images": [image], "labels one-hot" if is_one_hot else "labels": label, "splits": split, "groups": group}
    roles["random picks"] = picked
    rest = [i for i in range(len(header)) if i not in (image, *label, *group, *split, *picked)]
    unused = [f"column {quoted(header[i])}" for i in rest if header[i]]
    unused += [f"column {i + 1}, which has no name" for i in rest if not header[i] and any(table.texts(i))]
    return Labelling(
        labels=texts,
        groups=[label_text(text) for text in table.texts(group[0])] if group else empty,
        splits=splits,
        picks=[way if way in (RANDOM, TYPICAL) else "" for way in ways[picked[0]]] if picked else empty,
        columns_used=", ".join(f"{role} in {table.names(own)}" for role, own in roles.items() if own),
        unused=(*unused, *table.unused),
        are_cells=labels.are_cells,
    )


def _refuse_boxes(table: Table, cure: str) -> None:
    keys = {re.sub(r"^(b?box|roi|bndbox)(?=[xywhlrt]|bottom)", "", column_key(name)): name for name in table.header}
    for box in map(str.split, _BOXES):
        if keys.keys() >= set(box):
            raise RegionsOnlyError(
                f"{table.origin} holds boxes, in {some(quoted(keys[key]) for key in box)}, so its labels are those of "
                f"objects. To detect them, use --task detection. To label whole images, {cure}."
            )


def _without_unlabelled(table: Table, labels: list[str], splits: list[str], others: Sequence[int]) -> list[str]:
    """Return the labels without those of cancelled tasks, and without "no tags" where nobody has said so."""
    for i in others:
        key = column_key(table.header[i])
        if key in _CANCELLED:
            labels = ["" if mark_in(cell) else own for own, cell in zip(labels, table.texts(i), strict=True)]
        elif key in ("error", "annotationid"):  # a failed prediction; Label Studio leaves a skipped task's cell empty
            is_open = (key != "error" or bool(cell) for cell in table.texts(i))
            labels = ["" if own == NO_TAGS and is_so else own for own, is_so in zip(labels, is_open, strict=True)]
    labelled_splits = {split for split, label in zip(splits, labels, strict=True) if label not in ("", NO_TAGS)}
    return [label if split in labelled_splits else "" for label, split in zip(labels, splits, strict=True)]


def _refuse_denials(table: Table, position: int, labels: list[str], repeats: Sequence[list[int]]) -> None:
    """Stop if a column denies or doubts the label of a row.

    Its name or its words may show that. So does a yes beside a no among `repeats`, the rows of one image's tags.
    """
    key, texts = column_key(table.header[position]), table.texts(position)
    answers = {text: _ANSWERS.get(text.casefold(), mark_in(text)) for text in set(texts) - {""}}
    are_answers = all(answer is not None and abs(answer) <= 1 for answer in answers.values())
    is_denying = bool(_DENYING.fullmatch(key))
    against = {text for text in answers if text.casefold() in _DOUBTS}
    if (
        is_denying
        or _AFFIRMING.fullmatch(key)
        or (are_answers and any(len({texts[i] for i in own}) > 1 for own in repeats))
    ):
        against |= {text for text, answer in answers.items() if answer is not None and (answer > 0.5) == is_denying}
    for row, text in enumerate(texts):
        if text in against and labels[row] and (are_answers or text != labels[row]):
            raise RegraftError(
                f"The column {table.names([position])} of {table.origin} seems to deny or doubt some labels: it holds "
                f"{quoted(text)} on {table.place(row)}. Delete such rows, or the column if it means something else."
            )


def _unnamed_labels(table: Table, others: list[int], labels_optional: bool) -> list[int]:
    """Return the label's columns in a table without a usual name for it: several one-hot ones, or the only one left."""
    if os.path.basename(table.origin).startswith("metadata."):
        others = [i for i in others if column_key(table.header[i]) not in _CAPTIONS]
    left = [
        i for i in others if table.header[i] and (len(others) == 1 or column_key(table.header[i]) not in _NOT_LABELS)
    ]
    left = [i for i in left if column_key(table.header[i]) not in _NEVER_CLASSES] or left
    counts = {i: Counter(filter(None, table.texts(i))) for i in left}
    filled = [i for i in left if counts[i]]
    if len(filled) < 2:
        left = filled or left
        return left if len(left) == 1 and not labels_optional else []
    # One stray cell does not hide a one-hot column: reading it then names that cell.
    strays = {i: sum(count for text, count in counts[i].items() if mark_in(text) not in (-1, 0, 1)) for i in left}
    marks = [i for i in left if strays[i] < 0.3 * max(1, counts[i].total())]
    rivals = [i for i in filled if i not in marks and _may_be_labels(table, i)]
    if len(set(marks) & set(filled)) < 2 or (rivals and labels_optional):
        return []
    if rivals:
        advice = f"If {table.names(marks)} mark the classes with 1 and 0, delete {table.names(rivals)}."
        raise UnclearColumnsError(table.origin, table.header, advice)
    return marks


def _is_one_of_each(table: Table, positions: Sequence[int]) -> bool:
    """Return whether every row has a 1 in exactly one of these columns, and 0 in the others."""
    rows = zip(*map(table.texts, positions), strict=True)
    return all(map(table.is_yes_or_no, positions)) and all(
        sum(bool(mark_in(cell)) for cell in row) == 1 for row in rows
    )


def _may_be_labels(table: Table, position: int) -> bool:
    """Return whether a column could hold the labels, as remarks, a constant or a text of its own in each row cannot."""
    distinct = set(table.texts(position))
    varies = 1 < len(distinct) < len(table.row_numbers) or any(re.fullmatch(r"-?\d+[.,]\d+", own) for own in distinct)
    return varies and column_key(table.header[position]) not in _REMARKS


def _stated_splits(table: Table, others: list[int], has_label: bool) -> tuple[list[int], list[str]]:
    """Return the columns that state the splits, and each row's split."""
    by_name = {i: _splits_by_name(table, i) for i in others}
    stated = {i: splits for i, splits in by_name.items() if splits}
    if len({tuple(splits) for splits in stated.values()}) > 1:
        raise RegraftError(f"The columns {table.names(stated)} of {table.origin} all state splits. Keep one.")
    if stated:
        return list(stated), next(iter(stated.values()))

    flagged = {i: _flagged_split(table, i, has_label) for i in others}
    flags = {i: split for i, split in flagged.items() if split}
    if flags:
        splits = ["test" if "train" in flags.values() else "train"] * len(table.row_numbers)
        for i in sorted(flags, key=lambda i: flags[i] != "train"):  # a row with two marks is not trained on
            splits = [flags[i] if mark_in(cell) else own for cell, own in zip(table.texts(i), splits, strict=True)]
        return list(flags), splits

    for i in others:
        if _FOLD_COLUMN.fullmatch(column_key(table.header[i])) and len(set(table.texts(i))) > 1:
            raise RegraftError(
                f"The column '{table.header[i]}' of {table.origin} holds folds, and it is unclear which to test on. "
                "Name one: add a column 'split' that says test in its rows. Or delete the column to train on all."
            )
    return [], [""] * len(table.row_numbers)


def _splits_by_name(table: Table, position: int) -> list[str] | None:
    """Return each row's split if the column holds names of splits, or None if it holds something else."""
    name = table.header[position]
    cells = column_labels(table, position, Columns()).texts if name in table.class_names else table.texts(position)
    values = {cell for cell in cells if cell.casefold() not in _NO_SPLIT}
    is_called_split = column_key(name) in _SPLIT_COLUMNS
    if not values or (len(values) > _MOST_SPLIT_VALUES and not is_called_split):
        return None
    clear = {split_named(value) for value in values} - {None}
    is_called_split |= bool(clear) and column_key(name) in _LIKELY_SPLIT_COLUMNS
    if not is_called_split and clear <= {"validation"}:  # a status column may well say "valid"
        return None
    splits = {value: split_named(value) or split_in(value) for value in values}
    strange = sorted(value for value, split in splits.items() if split is None)
    if not strange:
        return [splits.get(cell) or "" for cell in cells]
    if not is_called_split and len(clear) < 2:  # "train" among "bus" and "car"
        return None
    raise RegraftError(
        f"The column '{name}' of {table.origin} seems to state splits, but holds {some(map(quoted, strange))}. "
        "Write train, val or test in each row, or delete the column."
    )


def _flagged_split(table: Table, position: int, has_label: bool) -> str | None:
    """Return the split that a yes-or-no column such as `is_valid` marks. A bare `train` may be a one-hot class."""
    words = words_of(table.header[position])
    has_prefix = words[:1] in (["is"], ["in"], ["for"])
    if not (has_prefix or has_label):
        return None
    split = split_named(" ".join(words[1:] if has_prefix else words))
    if not (split and table.is_yes_or_no(position)):
        return None
    says_only_valid = words[-1] == "valid" and all(map(mark_in, table.texts(position)))
    return None if says_only_valid else split
