"""Telling from a name, of a folder, a file or in a cell, which split it stands for."""

import re
import unicodedata
from collections.abc import Iterable

SPLITS = ("train", "validation", "test", "unlabelled")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "validation",
    "valid": "validation",
    "validate": "validation",
    "validating": "validation",
    "validation": "validation",
    "test": "test",
    "tests": "test",
    "testing": "test",
    "unlabelled": "unlabelled",
    "unlabeled": "unlabelled",
}
# These could as well be classes, so as folders they count only beside a training split.
_RARER_NAMES = {
    "dev": "validation",
    "eval": "validation",
    "evaluation": "validation",
    "holdout": "test",
    "heldout": "test",
}
IMAGE_FOLDERS = {"images", "image", "imgs", "img", "photos", "pictures", "jpegimages"}  # these name no class
_FILLERS = {"set", "sets", "data", "dataset", "split", "image", "images", "img", "imgs", "photos", "files", "v"}
_PHRASES = re.compile(r"\b(train val|un labell?ed|hold out|held out)\b")
_GLUED = re.compile(rf"\b({'|'.join(SPLIT_NAMES)})({'|'.join(_FILLERS)})\b")
_FOLD = re.compile(r"(.*[\W_])?(k?fold|split|cv)[\W_]*\d+([\W_].*)?", re.IGNORECASE)


def words_of(name: str) -> list[str]:
    """Return the words of a name in lower case, without digits: `TrainSet_2017` gives train and set."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).casefold()
    text = " ".join(re.findall(r"[^\W\d_]+", spaced))
    text = _PHRASES.sub(lambda found: found[0].replace(" ", ""), text)
    return _GLUED.sub(r"\1 \2", text).split()


def split_in(name: str) -> str | None:
    """Return the split that any word of the name stands for, as in `cifar-test-00001`, or None. The last one wins."""
    known = SPLIT_NAMES | _RARER_NAMES
    return next((known[word] for word in reversed(words_of(name)) if word in known), None)


def split_named(name: str) -> str | None:
    """Return the split that the whole name stands for, as `Testing` and `val_images` do and `test_tube` does not."""
    words = [word for word in words_of(name) if word not in _FILLERS]
    if words == ["no", "label"]:  # CVAT's folder of unlabelled images
        return "unlabelled"
    return SPLIT_NAMES.get(words[0]) if len(words) == 1 else None


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each name that stands for one, among the names of folders that lie side by side.

    Other words in a name are allowed where the training split has the same ones: `seg_train` and `seg_test`.
    """
    names = list(names)
    training_affixes = [_affix(name) for name in names if split_in(name) == "train"]
    paired = {name: split_in(name) for name in names if split_in(name) and _affix(name) in training_affixes}
    held_out_affixes = [_affix(name) for name, split in paired.items() if split != "train"]
    splits = {}
    for name in names:
        split = split_named(name)
        if split is None and name in paired and _affix(name) in held_out_affixes:
            split = paired[name]
        if split:
            splits[name] = split
    if any("invalid" in words_of(name) or words_of(name) == ["not", "valid"] for name in names):
        return {name: split for name, split in splits.items() if words_of(name) != ["valid"]}
    return splits


def is_fold(name: str) -> bool:
    """Return whether the name is that of a cross-validation fold, such as `fold_0`."""
    return bool(_FOLD.fullmatch(name))


def _affix(name: str) -> list[str]:
    return [word for word in words_of(name) if word not in {*_FILLERS, *SPLIT_NAMES, *_RARER_NAMES}]
