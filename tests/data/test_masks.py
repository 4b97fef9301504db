"""Masks are told from photos, matched to their defects in the usual layouts, and read by their numbers."""

from pathlib import Path

import numpy as np
import pytest
from helpers import save
from PIL import Image

from regraft import RegraftError
from regraft.data.images.files import UnreadableError
from regraft.data.images.masks import read_mask
from regraft.data.mask_files import masks_of
from regraft.data.objects.sources import open_objects
from regraft.data.sources import open_splits
from regraft.tasks.anomaly.labels import AnomalyLabels

SPOTS = np.zeros((16, 24), np.uint8)
SPOTS[2:8, 2:10], SPOTS[10:14, 16:22] = 1, 5


def write_set(root, masks_by_photo):
    for photo, masks in masks_by_photo.items():
        save(root / photo)
        for mask in masks:
            save(root / mask, SPOTS)
    return root


def masks_found(root, *data):
    return {
        Path(item.name).relative_to(root).as_posix(): [Path(mask).relative_to(root).as_posix() for mask in masks]
        for images in open_splits(*data or [root]).values()
        for item, masks in zip(images.items, masks_of(images).of_images, strict=True)
    }


GOOD = {"train/good/000.png": [], "test/good/000.png": []}
VISA = {"Data/Images/Normal/000.JPG": [], "Data/Images/Anomaly/000.JPG": ["Data/Masks/Anomaly/000.png"]}
LAYOUTS = {
    "MVTec AD": GOOD | {f"test/{kind}/000.png": [f"ground_truth/{kind}/000_mask.png"] for kind in ("bent", "cut")},
    "LOCO": GOOD
    | {
        "test/logical/000.png": ["ground_truth/logical/000/000.png", "ground_truth/logical/000/001.png"],
        "test/logical/001.png": ["ground_truth/logical/001/000.png"],
    },
    "AD 2": {
        "train/good/000_regular.png": [],
        "test_public/good/000_regular.png": [],
        "test_public/bad/000_regular.png": ["test_public/ground_truth/bad/000_regular_mask.png"],
    },
    "BTAD": {"train/ok/0.bmp": [], "test/ok/0.bmp": [], "test/ko/0.bmp": ["ground_truth/ko/0.png"]},
    "VisA": VISA,
    "one folder of masks": GOOD | {"test/bad/000.png": ["masks/000.png"]},
    "beside the photos": GOOD | {"test/bad/1.jpg": ["test/bad/1_mask.png", "test/bad/1_mask_2.png"]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_usual_layouts_are_anomaly_sets_with_masks(tmp_path, layout, caplog):
    assert masks_found(write_set(tmp_path, LAYOUTS[layout])) == LAYOUTS[layout]
    splits, labels = open_splits(tmp_path), AnomalyLabels()
    assert labels.suits(splits["train"])
    train = labels.for_training(splits.pop("train"))
    assert not any(own.skipped for own in (train, *(labels.for_scoring(own, train.classes) for own in splits.values())))
    assert not caplog.messages


@pytest.mark.parametrize(
    "layout",
    [
        {"normal_dir/image1.png": [], "abnormal_dir/image20.png": ["mask_dir/mask20.png"]},
        {"shots/good/1.png": [], "shots/bad/Caf\u00e9.png": ["GT/caf\u00e9_gt.png"]},
        GOOD | {"train/bad/000.png": [], "test/bad/000.png": ["masks/000.png"]},
    ],
)
def test_a_mask_goes_to_the_likeliest_photo(tmp_path, layout):
    labelled = [AnomalyLabels().for_training(own) for own in open_splits(write_set(tmp_path, layout)).values()]
    assert [masks for own in labelled for masks in masks_of(own).of_images if masks] == [
        [str(tmp_path / mask) for mask in masks] for masks in layout.values() if masks
    ]


def test_visas_table_gives_the_splits_and_its_products_are_no_classes(tmp_path):
    write_set(tmp_path / "candle", VISA), write_set(tmp_path / "cashew", VISA)
    table = tmp_path / "1cls.csv"
    rows = [
        f"{split},{Path(name).parent.name},candle/{name}" for split, name in zip(("train", "test"), VISA, strict=True)
    ]
    table.write_text("\n".join(["split,label,image", *rows]))
    assert masks_found(tmp_path / "candle", tmp_path, table) == VISA
    table.unlink()
    with pytest.raises(RegraftError, match=f"name one outer folder, such as {tmp_path / 'candle'}"):
        open_splits(tmp_path)["train"].labelled()
    assert masks_found(tmp_path / "candle") == VISA
    save(tmp_path / "candle/Data/Images/Anomaly/001.JPG")
    kinds = {"Normal/000": "normal", "Anomaly/000": "melt", "Anomaly/001": '"melt,scratch"'}
    rows = [f"candle/Data/Images/{name}.JPG,{kind}" for name, kind in kinds.items()]
    (tmp_path / "candle/image_anno.csv").write_text("\n".join(["image,label", *rows]))
    assert AnomalyLabels().for_training(open_splits(tmp_path / "candle")["train"]).classes == ("Anomaly", "Normal")


def test_masks_that_match_no_image_are_named_until_they_are_renamed(tmp_path, caplog):
    write_set(tmp_path, GOOD | {"test/bad/1.png": ["ground_truth/bad/first.png"]})
    AnomalyLabels().for_scoring(open_splits(tmp_path)["test"], ["good"])
    assert "first.png" in caplog.text
    (tmp_path / "ground_truth/bad/first.png").rename(tmp_path / "ground_truth/bad/1.png")
    assert masks_found(tmp_path)["test/bad/1.png"] == ["ground_truth/bad/1.png"]


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("set/img/{}.jpg", "set/labels/{}.png"),
        ("train/images/{}.jpg", "train/annotations/{}.png"),
        ("images/train/{}.jpg", "masks/train/{}.png"),
        ("{}.jpg", "{}_mask.png"),
        ("cell{}/images/a.png", "cell{}/masks/b.png"),
    ],
)
def test_data_for_segmentation_is_refused_as_such(tmp_path, photo, mask):
    write_set(tmp_path, {photo.format(number): [mask.format(number)] for number in range(3)})
    train = open_splits(tmp_path)["train"]
    for use in (train.for_classification, lambda: AnomalyLabels().for_training(train)):
        with pytest.raises(RegraftError, match=r"3 images with masks .* segmentation"):
            use()


def test_a_folder_of_masks_as_the_labels_is_refused_as_such(tmp_path):
    write_set(tmp_path, {"a/1.jpg": ["b/1.png"]})
    with pytest.raises(RegraftError, match=r"holds \.png files.* masks"):
        open_objects(tmp_path / "a", tmp_path / "b")


def with_palette(colours, values=SPOTS):
    image = Image.fromarray(values)
    image.putpalette(colours)
    return image


MASKS = {
    "numbers.png": Image.fromarray(SPOTS),
    "deep.png": Image.fromarray(SPOTS.astype(np.uint16) ** 6),
    "floats.tif": Image.fromarray(SPOTS / np.float32(5)),
    "bits.png": Image.fromarray(SPOTS > 0),
    "dark palette.png": with_palette([0, 0, 0] * 5 + [9, 9, 9]),
    "white first.png": with_palette([255, 255, 255, 0, 0, 0], (SPOTS == 0).astype(np.uint8)),
    "no black.png": with_palette([255, 255, 255] + [255, 0, 0] * 5),
    "colours.png": Image.fromarray(np.dstack([SPOTS == 1, SPOTS * 0, SPOTS == 5]).astype(np.uint8)),
    "black strokes.png": Image.fromarray(np.dstack([SPOTS * 0] * 3 + [SPOTS * 51])),
    "lossy.jpg": Image.fromarray((SPOTS > 0).astype(np.uint8) * 255),
    "larger.png": Image.fromarray(SPOTS.repeat(3, 0).repeat(3, 1)),
}


@pytest.mark.parametrize("name", MASKS)
def test_any_value_but_zero_is_a_defect(tmp_path, name):
    photo, mask = save(tmp_path / "photo.png", SPOTS), save(tmp_path / name, MASKS[name])
    assert np.array_equal(read_mask([str(mask)], photo, 24), SPOTS > 0)


def test_masks_are_joined_and_turned_as_their_photo_is(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    photo = save(tmp_path / "photo.jpg", SPOTS, exif=exif)
    stored, upright = save(tmp_path / "1.png", SPOTS == 1), save(tmp_path / "5.png", np.rot90(SPOTS == 5, -1).copy())
    assert np.array_equal(read_mask([str(stored), str(upright)], photo, 24), np.rot90(SPOTS > 0, -1))
    with pytest.raises(UnreadableError, match="16×24 pixels"):
        read_mask([str(save(tmp_path / "square.png", SPOTS[:, :16]))], photo, 24)
