"""Copies are found from pixels and Roboflow's names, and distinct images stay distinct."""

import io
from dataclasses import replace

import numpy as np
import pytest
from helpers import save, striped_set
from PIL import Image, ImageDraw, ImageEnhance
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors

import regraft
from regraft.data.copies import near_duplicates, neighbours
from regraft.data.copies.duplicates import duplicate_groups, warn_of_conflicts
from regraft.data.image_set import ImageSet
from regraft.data.images.items import FileItem, MemoryItem
from regraft.data.store import PixelStore, build_store


def photo(seed, size=(203, 157)):
    """Blotches of several sizes, as a photo has detail at every scale."""
    random = np.random.default_rng(seed)
    layers = [Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8)) for cells in (4, 10, 30)]
    return Image.fromarray(np.mean([layer.resize(size) for layer in layers], axis=0).astype(np.uint8))


def saved(image, form="JPEG", quality=85):
    file = io.BytesIO()
    image.save(file, form, quality=quality)
    return file.getvalue()


def store_of(contents, side=32):
    items = [MemoryItem(contents.__getitem__, row) for row in range(len(contents))]
    return build_store(ImageSet.of("images", items, [None] * len(items)), side)


def roboflow_store(folder, *files):
    """Each file is the name of its original, its label, and the seed of its pixels."""
    paths = [folder / f"{original}_jpg.rf.{row:032}.png" for row, (original, _, _) in enumerate(files)]
    items = [FileItem(str(save(path, photo(file[2], (32, 32))))) for path, file in zip(paths, files, strict=True)]
    return build_store(ImageSet.of(folder, items, [label for _, label, _ in files]), 32)


def sets(groups):
    return sorted(np.flatnonzero(groups == group).tolist() for group in np.unique(groups))


EDITS = {
    "larger": lambda image: saved(image.resize((500, 400))),
    "much smaller": lambda image: saved(image.resize((48, 37))),
    "low quality": lambda image: saved(image, quality=15),
    "webp": lambda image: saved(image, "WEBP", 60),
    "brighter": lambda image: saved(ImageEnhance.Brightness(image).enhance(1.1)),
    "cropped": lambda image: saved(image.crop((4, 0, 203, 154))),
} | {turn.name: lambda image, turn=turn: saved(image.transpose(turn)) for turn in Image.Transpose}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_joins_its_original_and_no_other(edit):
    photos = [photo(seed) for seed in range(4)]
    groups = duplicate_groups(store_of(photos), store_of([EDITS[edit](image) for image in photos]))
    assert sets(groups) == [[0, 4], [1, 5], [2, 6], [3, 7]]


@pytest.mark.parametrize("side", [8, 31, 32, 100, 1024])
@pytest.mark.parametrize("has_pixels", [True, False])
def test_the_answer_is_the_same_from_any_store(side, has_pixels):
    store = store_of([saved(photo(0)), saved(photo(1)), EDITS["much smaller"](photo(0))], side)
    assert sets(duplicate_groups(store if has_pixels else replace(store, pixels=None))) == [[0, 2], [1]]


def test_originals_are_decoded_once_and_without_repeating_warnings(tmp_path, caplog, monkeypatch):
    stack = save(tmp_path / "stack.tif", photo(10), save_all=True, append_images=[photo(11)])
    items = [FileItem(str(path)) for path in (stack, save(tmp_path / "a.png", photo(10)), tmp_path / "missing.png")]
    store = build_store(ImageSet.of(tmp_path, items, "aaa"), 8)
    assert len(caplog.messages) == 2
    assert sets(duplicate_groups(store)) == [[0, 1]]
    assert len(caplog.messages) == 2
    monkeypatch.delattr(PixelStore, "take")
    assert sets(duplicate_groups(store.subset(np.array([1])), store, store.subset(np.array([0, 0])))) == [[*range(5)]]


@pytest.mark.parametrize(
    "images",
    [
        lambda: striped_set(100)[0],
        lambda: (load_digits().images[:600] * 15).astype(np.uint8),
        lambda: np.random.default_rng(0).integers(0, 256, (200, 8, 8, 3), np.uint8),
        lambda: [np.full((8, 8), level, np.uint8) for level in range(256)],
    ],
    ids=["stripes", "digits", "noise", "blank"],
)
def test_images_of_one_kind_stay_distinct(images):
    groups = duplicate_groups(store_of(images()))
    assert len(set(groups)) == len(groups)


def test_a_small_defect_or_another_colour_or_contrast_makes_another_image():
    good = photo(0, (600, 600))
    scratched = good.copy()
    ImageDraw.Draw(scratched).line((300, 300, 330, 320), "black", width=4)
    luma, blue, red = good.convert("YCbCr").split()
    tinted = Image.merge("YCbCr", (luma, blue.point(lambda level: level + 30), red)).convert("RGB")
    faint = Image.merge("YCbCr", (luma.point(lambda level: 96 + level // 4), blue, red)).convert("RGB")
    store = store_of([good, saved(good, quality=20), scratched, tinted, faint])
    assert sets(duplicate_groups(store)) == [[0, 1], [2], [3], [4]]


@pytest.mark.parametrize(
    ("noise", "expected"), [(3, [[n, n + 24, n + 48] for n in range(24)]), (30, sets(np.arange(72)))]
)
def test_tiny_images_are_copies_under_slight_noise_only(noise, expected):
    random = np.random.default_rng(0)
    images = np.tile(random.normal(128, 30, (24, 8, 8)), (3, 1, 1)) + random.normal(0, noise, (72, 8, 8))
    assert sets(duplicate_groups(store_of(images.clip(0, 255).astype(np.uint8), side=8))) == expected


def test_a_slow_pan_does_not_become_one_set():
    scene = photo(0, (400, 400))
    frames = [scene.crop((left, 0, left + 200, 200)) for left in range(0, 200, 2)]
    assert sets(duplicate_groups(store_of(frames[:2]))) == [[0, 1]]
    assert max(members[-1] - members[0] for members in sets(duplicate_groups(store_of(frames)))) <= 20


def test_many_copies_of_one_photo_are_one_set():
    original = photo(0)
    copies = [
        saved(original.resize((side, side)), quality=quality) for side in (64, 90, 128) for quality in range(60, 90)
    ]
    assert sets(duplicate_groups(store_of([*copies, photo(1)]))) == [list(range(90)), [90]]


def test_the_pairs_checked_grow_in_step_with_the_images(monkeypatch):
    monkeypatch.setattr(neighbours, "EXACT_UP_TO", 64)
    monkeypatch.setattr(neighbours, "LEAF_SIZE", 64)
    checked, check = [], near_duplicates.are_copies
    monkeypatch.setattr(near_duplicates, "are_copies", lambda *args: checked.append(len(args[1])) or check(*args))
    random = np.random.default_rng(0)
    originals = random.integers(0, 250, (200, 16, 16), np.uint8)
    nearly_blank = random.integers(254, 256, (300, 16, 16), np.uint8)
    copies = originals + random.integers(0, 6, originals.shape, np.uint8)
    groups = duplicate_groups(store_of(np.concatenate([originals, copies, nearly_blank, 0 * nearly_blank])))
    assert sets(groups[:400]) == [[row, row + 200] for row in range(200)]
    assert len(set(groups[700:])) == 1
    assert sum(checked) < 4 * 700


def test_neighbours_agree_with_scikit_learn():
    vectors = np.random.default_rng(0).normal(size=(700, 10)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = NearestNeighbors(n_neighbors=3).fit(vectors).kneighbors(return_distance=False)
    expected = {(min(row, other), max(row, other)) for row, others in enumerate(nearest) for other in others}
    assert set(map(tuple, neighbours.neighbour_pairs(vectors, 3))) == expected


def test_an_empty_store_has_no_groups():
    store = store_of([photo(0)])
    empty = store.subset(np.arange(0))
    assert duplicate_groups(empty).tolist() == []
    assert duplicate_groups(empty, store, empty).tolist() == [0]


def test_roboflows_unlabelled_copies_join_the_labelled_photo(tmp_path):
    labelled = roboflow_store(tmp_path / "test", ("x", "cat", 0), ("1", "cat", 1), ("1", "dog", 2))
    pool = roboflow_store(
        tmp_path / "pool", ("x", None, 3), ("1", None, 4), ("1", None, 2), ("y", None, 5), ("y", None, 6)
    )
    assert sets(duplicate_groups(labelled, pool)) == [[0, 3], [1, 4], [2, 5], [6, 7]]
    assert sets(duplicate_groups(pool, labelled)) == [[0, 5], [1, 6], [2, 7], [3, 4]]


@pytest.mark.parametrize(
    ("one", "other", "are_same"), [("3", "3.0", True), ("a;b", "b; a", True), ("3", "30", False), ("a;b", "a", False)]
)
def test_numbers_and_tags_are_compared_by_meaning(tmp_path, caplog, one, other, are_same):
    store = roboflow_store(tmp_path, ("x", one, 0), ("x", other, 1))
    assert len(set(duplicate_groups(store))) == (1 if are_same else 2)
    warn_of_conflicts(store, np.zeros(2, int))
    assert ("different labels" in caplog.text) != are_same


def test_resized_copies_across_splits_are_reported_until_they_are_removed(tmp_path, caplog):
    for number in range(6):
        save(tmp_path / "train" / "ab"[number % 2] / f"{number}.jpg", photo(number))
    save(tmp_path / "test/a/new.jpg", photo(9))
    copy = save(tmp_path / "test/b/small.jpg", photo(3).resize((80, 80)))
    assert regraft.fit(tmp_path, cut="pixels", size=8).test.images == 1
    assert "Left out 1 of the 2 test images" in caplog.text
    assert f"{copy} (with {tmp_path / 'train/b/3.jpg'})" in caplog.text
    assert "overlap" in [finding.kind for finding in regraft.check(tmp_path).findings]
    copy.unlink()
    assert "overlap" not in [finding.kind for finding in regraft.check(tmp_path).findings]


def test_a_split_of_nothing_but_copies_is_not_scored(caplog):
    pairs = [(photo(seed), seed % 2) for seed in range(5)]
    model = regraft.fit({"train": pairs, "test": pairs}, cut="pixels", size=8)
    assert model.test is None
    assert "Left out 5 of the 5 test images" in caplog.text and "#2 (with #2) and 2 more" in caplog.text
    with pytest.raises(regraft.RegraftError, match="No test image is new to the model"):
        regraft.evaluate(model, {"train": pairs, "test": pairs})
