"""Masks as people bring them: each untidy form gives the classes of its clean one, or stops with a cure."""

import json

import numpy as np
import pytest
from helpers import save
from PIL import Image, ImageFilter

import regraft
from regraft import RegraftError
from regraft.data.masks.sources import open_masks
from regraft.data.tables.columns import Columns
from regraft.tasks.entry import LabelledData
from regraft.tasks.registry import tasks_for

THREE = np.zeros((40, 60), np.uint8)
THREE[4:20, 6:30], THREE[24:36, 36:56] = 1, 2
TWO = (THREE == 1).astype(np.uint8)
COLOURS = np.array([(0, 0, 0), (200, 0, 0), (0, 90, 255)], np.uint8)
BINARY = ("background", "foreground")


def photo(number, shape=THREE.shape):
    return np.random.default_rng(number).integers(0, 256, (*shape, 3), np.uint8)


def write(root, mask, photos="images/{}.png", masks="masks/{}.png", **legends):
    for number in range(2):
        save(root / photos.format(number), photo(number)), save(root / masks.format(number), mask)
    for name, text in legends.items():
        (root / f"{name}.txt").write_bytes(text.encode())
    return root


def read(data, labels=None, split="train"):
    return open_masks(data, labels, Columns())[split]


def with_palette(mask, colours):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes())
    return image


def strokes_of(mask):
    return np.where(np.arange(40)[:, None] % 10 == 5, mask, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("photos", "masks", "labels"),
    [
        ("images/{}.jpg", "masks/{}.png", None),
        ("images/{}.jpg", "labels/{}.png", None),
        ("train/images/{}.jpg", "train/annotations/{}.png", None),
        ("images/train/{}.jpg", "masks/train/{}.png", None),
        ("leaf{}.jpg", "leaf{}_mask.png", None),
        ("images/leaf{}.jpg", "masks/leaf{}_mask.tif", None),
        ("photos/{}.jpg", "painted/{}.png", "painted"),
    ],
)
def test_each_layout_is_segmentation(tmp_path, photos, masks, labels):
    write(tmp_path, THREE, photos, masks)
    data, labels = (tmp_path / "photos", tmp_path / labels) if labels else (tmp_path, None)
    assert [entry.name for entry in tasks_for(LabelledData(data, labels), None)] == ["segmentation"]
    assert len(train := read(data, labels)) == 2
    assert np.array_equal(train.labels(1), THREE)


def test_a_set_of_defects_with_masks_is_not_segmentation(tmp_path):
    write(tmp_path, 255 * TWO, "test/crack/{}.png", "ground_truth/crack/{}_mask.png")
    save(tmp_path / "train/good/0.png", photo(5))
    assert "segmentation" not in [entry.name for entry in tasks_for(LabelledData(tmp_path), None)]


STROKES = strokes_of(THREE)
FORMS = {
    "numbers": (THREE, {}, ("0", "1", "2"), THREE),
    "named": (THREE, {"classes": "\ufeffsoil\r\nweed \r\ncrop\r\n\r\n"}, ("soil", "weed", "crop"), THREE),
    "palette": (with_palette(THREE, COLOURS[::-1]), {}, ("0", "1", "2"), THREE),
    "16 bits": (THREE.astype(np.uint16) * 300, {}, ("0", "300", "600"), THREE),
    "grey as RGB": (np.dstack([THREE] * 3), {}, ("0", "1", "2"), THREE),
    "colours": (COLOURS[[0, 2, 1]][THREE], {}, ("#000000", "#005aff", "#c80000"), THREE),
    "legend": (
        COLOURS[THREE],
        {"labelmap": "# label:color_rgb:parts:actions\nsoil:0,0,0::\nweed:200,0,0::\ncrop:0,90,255::\n"},
        ("soil", "weed", "crop"),
        THREE,
    ),
    "0 and 1": (TWO, {}, BINARY, TWO),
    "0 and 255": (255 * TWO, {}, BINARY, TWO),
    "1 bit": (TWO > 0, {}, BINARY, TWO),
    "one name": (255 * TWO, {"classes": "crack"}, ("background", "crack"), TWO),
    "smoothed": (Image.fromarray(255 * TWO).resize((180, 120), Image.Resampling.BILINEAR), {}, BINARY, TWO),
    "255 beside numbers": (STROKES, {}, ("0", "1", "2"), STROKES),
    "255 beside 0 and 1": (strokes_of(TWO), {}, BINARY, strokes_of(TWO)),
    "transparent": (
        np.dstack([COLOURS[[0, 2, 1]][THREE], np.where(STROKES == 255, 0, 160).astype(np.uint8)]),
        {},
        ("#000000", "#005aff", "#c80000"),
        STROKES,
    ),
    "larger": (THREE.repeat(2, 0).repeat(2, 1), {}, ("0", "1", "2"), THREE),
}


@pytest.mark.parametrize(("mask", "legends", "classes", "expected"), FORMS.values(), ids=FORMS)
def test_each_form_of_mask_gives_its_classes(tmp_path, mask, legends, classes, expected):
    train = read(write(tmp_path, mask, **legends))
    assert train.classes == classes
    assert np.array_equal(train.labels(0), expected)
    assert train.shares[0] == pytest.approx([(expected == n).mean() for n in range(len(classes))], abs=1e-3)


def test_two_levels_survive_jpeg_and_more_stop(tmp_path):
    assert np.array_equal(read(write(tmp_path / "two", 255 * TWO, masks="masks/{}.jpg")).labels(0), TWO)
    blurred = Image.fromarray(COLOURS[THREE]).filter(ImageFilter.GaussianBlur(0.7))
    for name, mask, suffix in (("lossy", COLOURS[THREE], "jpg"), ("blurred", blurred, "png")):
        with pytest.raises(RegraftError, match="blended values"):
            read(write(tmp_path / name, mask, masks="masks/{}." + suffix))


def test_images_without_a_mask_are_unlabelled_and_empty_masks_are_background(tmp_path):
    write(tmp_path, 255 * TWO)
    save(tmp_path / "masks/1.png", 0 * TWO), save(tmp_path / "images/2.png", photo(2))
    save(tmp_path / "masks/lost.png", TWO)
    train = read(tmp_path)
    assert train.shares[1].tolist() == [1, 0]
    assert [skip.reason for skip in train.images.skipped] == ["a mask of no photo"]
    assert [item.name for item in read(tmp_path, split="unlabelled").images.items] == [str(tmp_path / "images/2.png")]


def test_a_mask_is_turned_as_its_photo_where_only_that_fits(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, mask in {"stored": np.rot90(THREE), "upright": THREE, "square": THREE[:, :40]}.items():
        save(tmp_path / f"images/{name}.jpg", photo(len(name), (60, 40)), exif=exif)
        save(tmp_path / f"masks/{name}.png", np.ascontiguousarray(mask))
    train = read(tmp_path)
    assert [np.array_equal(train.labels(row), THREE) for row in range(len(train))] == [True, True]
    assert ["its shape is not that of its photo" in skip.reason for skip in train.images.skipped] == [True]


def test_the_test_masks_take_the_classes_of_training(tmp_path):
    write(tmp_path / "train", THREE, classes="soil\nweed\ncrop")
    write(tmp_path / "test", THREE, classes="Soil\ncrop\nweed")
    assert np.array_equal(read(tmp_path, split="test").labels(0), np.array([0, 2, 1])[THREE])


def test_outlines_are_filled_with_the_small_over_the_large(tmp_path):
    squares = {"seed": [[10, 10], [20, 10], [20, 20], [10, 20]], "fruit": [[5, 5], [35, 5], [35, 35], [5, 35]]}
    shapes = [{"label": name, "points": points, "shape_type": "polygon"} for name, points in squares.items()]
    save(tmp_path / "a.png", photo(0))
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes, "imagePath": "a.png"}))
    train = read(tmp_path)
    assert train.classes == ("background", "fruit", "seed")
    assert np.bincount(train.labels(0).ravel()).tolist() == [1500, 800, 100]


def test_doubts_stop_and_their_cures_work(tmp_path):
    write(tmp_path, THREE, classes="soil\nweed")
    with pytest.raises(RegraftError, match=r"0\.png holds 2, which .*classes\.txt does not name"):
        read(tmp_path)
    (tmp_path / "classes.txt").write_text("soil\nweed\ncrop")
    second = save(tmp_path / "masks/0_mask.png", THREE)
    with pytest.raises(RegraftError, match="has two masks"):
        read(tmp_path)
    second.unlink()
    assert read(tmp_path).classes == ("soil", "weed", "crop")


def test_strokes_of_one_class_are_refused_by_check_as_by_fit(tmp_path):
    write(tmp_path, np.dstack([COLOURS[TWO], 255 * TWO]))
    assert "Paint the background" in regraft.check(tmp_path).error
