"""What the folders of a data set are taken for: splits, classes, masks, wrappers and regraft's own output."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import save

from regraft import RegraftError
from regraft.data.objects.sources import holds_objects
from regraft.data.sources import describe, open_images, open_splits, training_split


def tree(root, *names):
    for name in names:
        save(root / name, format="PNG")
    return root


def two_classes(*folders):
    return [f"{folder}/{name}/1.png" for folder in folders for name in ("cat", "dog")]


def labels_by_split(*data):
    return {split: images.class_names() for split, images in open_splits(*data).items()}


def training(*data):
    return training_split(open_splits(*data)).for_classification()


def skipped(*data):
    return {Path(file).name: reason for images in open_splits(*data).values() for file, reason in images.skipped}


def mask(path, value=255):
    pixels = np.zeros((16, 16), np.uint8)
    pixels[4:9, 4:9] = value
    return save(path, pixels)


PETS = ["cat", "dog"]


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("seg_train", "seg_test", "test"),
        ("train", "final_test_a", "test"),
        ("TrainingData", "DevSet", "validation"),
        ("01 train", "02 hold-out", "test"),
        ("train2017", "val2017", "validation"),
        ("trainval", "test", "test"),
        ("labelled", "unlabelled", "unlabelled"),
    ],
)
def test_splits_by_any_usual_name(tmp_path, train, other, split):
    assert labels_by_split(tree(tmp_path, *two_classes(train, other))) == {"train": PETS, split: PETS}


@pytest.mark.parametrize(
    "classes", [("test_tube", "train_station"), ("invalid", "valid"), ("dev", "sam"), ("mask", "no_mask")]
)
def test_classes_that_only_sound_like_splits_or_masks(tmp_path, classes, caplog):
    assert training(tree(tmp_path, *(f"{name}/1.png" for name in classes))).classes == classes
    assert not caplog.messages


def test_a_class_that_every_split_has_is_a_class_whatever_its_name(tmp_path, caplog):
    names = ["control", "test", "train"]
    tree(tmp_path, *(f"{split}/{name}/1.png" for split in ("train", "test") for name in names))
    assert (labels_by_split(tmp_path), caplog.messages) == ({"train": names, "test": names}, [])


@pytest.mark.parametrize(
    ("name", "split"), [("_Unlabeled", "unlabelled"), ("no_label", "unlabelled"), ("Test Images", "test")]
)
def test_a_split_beside_the_classes_is_no_class(tmp_path, name, split):
    assert labels_by_split(tree(tmp_path, *two_classes("."), f"{name}/1.png")) == {"train": PETS, split: [None]}


def test_a_lone_folder_in_a_split_is_a_class_only_if_it_can_be(tmp_path):
    tree(tmp_path, *two_classes("train"), "val/cat/day/1.png", "val/cat/night/1.png", "test/images/1.png")
    assert labels_by_split(tmp_path) == {"train": PETS, "validation": ["cat", "cat"], "test": [None]}


@pytest.mark.parametrize(
    ("names", "message", "cure"),
    [
        (two_classes("fold_0", "fold_1"), "folds.*Name one", "fold_0"),
        (two_classes("Fold1/train", "Fold1/test", "Fold2/train", "Fold2/test"), "Name one", "Fold1"),
        (two_classes("lernen", "pruefen"), "unclear which are the classes", "lernen"),
        (two_classes("pets/train", "pets/test", "toys/train", "toys/test"), "several data sets", "pets"),
        ([*two_classes("train"), "extra/1.png"], "beside extra", "train"),
        (two_classes("val", "valid"), "two folders for one split", "val"),
    ],
)
def test_structure_that_is_not_understood_stops_and_naming_one_folder_works(tmp_path, names, message, cure):
    with pytest.raises(RegraftError, match=message) as stop:
        training(tree(tmp_path, *names))
    assert str(tmp_path / cure) in str(stop.value)
    assert training(tmp_path / cure).classes == tuple(PETS)


def test_work_without_labels_goes_on_in_folds(tmp_path):
    assert len(open_splits(tree(tmp_path, *two_classes("fold_0", "fold_1")))["train"]) == 4


def test_numbered_folders_inside_the_classes_are_batches(tmp_path):
    tree(tmp_path, *(f"{name}/{year}/1.png" for name in PETS for year in (2023, 2024)))
    assert training(tmp_path).class_names() == ["cat", "cat", "dog", "dog"]


def test_everything_beside_the_splits_is_accounted_for(tmp_path):
    tree(tmp_path, *two_classes("train", "test"), "predict/1.png", "cover.png")
    (tmp_path / "README.md").write_text("hello")
    assert skipped(tmp_path).keys() == {"predict", "cover.png"}
    assert describe(open_splits(tmp_path)) == (
        f"Read as class folders: 2 training images, 2 test images.\nNot used: {tmp_path / 'README.md'}."
    )


@pytest.mark.parametrize(
    ("masks", "value"),
    [
        (["masks/cat/1.png", "masks/dog/1.png"], 255),
        (["GT/1.png"], 1),
        (["cat/masks/1.png", "dog/masks/1.png"], 255),
        (["cat/1_mask.png", "cat/1_mask_1.png", "dog/1-GT.bmp"], 255),
    ],
)
def test_masks_are_neither_photos_nor_a_class(tmp_path, masks, value):
    tree(tmp_path, *two_classes("."))
    for name in masks:
        mask(tmp_path / name, value)
    assert (labels_by_split(tmp_path), len(open_images(tmp_path))) == ({"train": PETS}, 2)
    assert skipped(tmp_path)
    assert all("mask" in reason for reason in skipped(tmp_path).values())


def test_only_good_parts_to_train_on_stops_a_classifier_and_moving_defects_over_works(tmp_path):
    tree(tmp_path, "train/good/1.png", "test/good/1.png", "test/bent/1.png", "test/bent/2.png")
    mask(tmp_path / "ground_truth/bent/1_mask.png")
    with pytest.raises(RegraftError, match=r"only the class 'good'.*--task anomaly.*add images of another class"):
        training(tmp_path)
    (tmp_path / "train/bent").mkdir()
    shutil.move(tmp_path / "test/bent/2.png", tmp_path / "train/bent")
    assert training(tmp_path).classes == ("bent", "good")


def test_own_output_is_ignored_but_not_a_class_with_another_programs_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tree(tmp_path, *two_classes("."), "model/drawn.png", "cat/copied/drawn.png"))
    (tmp_path / "model/run.json").write_text(json.dumps({"format": 1}))
    (tmp_path / "cat/copied/config.json").write_text(json.dumps({"format": 1, "kind": "classifier"}))
    (tmp_path / "dog/config.json").write_text(json.dumps({"format": "png"}))
    assert (labels_by_split("."), list(skipped("."))) == ({"train": PETS}, ["config.json"])


def write_table(path, *lines):
    path.write_text("\n".join(lines))
    return path


def test_a_table_among_unlabelled_images_is_found_and_the_rest_stay_for_pretraining(tmp_path):
    tree(tmp_path, "train/1.png", "train/2.png", "train/3.png", "test/1.png")
    write_table(tmp_path / "train.csv", "id,site,label", "1,a,cat", "2,b,dog")
    write_table(tmp_path / "test.csv", "id,site", "1,a")
    write_table(tmp_path / "sample_submission.csv", "id,label", "1,cat")
    assert labels_by_split(tmp_path) == {"train": [*PETS, None], "test": [None]}


def test_several_tables_stop_and_naming_one_works(tmp_path):
    tree(tmp_path, "1.png", "2.png")
    for name in ("anna.csv", "ben.csv"):
        write_table(tmp_path / name, "file,label", "1.png,cat", "2.png,dog")
    with pytest.raises(RegraftError, match=r"anna\.csv, ben\.csv.*--labels"):
        training(tmp_path)
    assert training(tmp_path, tmp_path / "anna.csv").class_names() == PETS


def test_predictions_among_the_images_are_not_taken_for_labels(tmp_path):
    write_table(tree(tmp_path, "1.png") / "out.csv", "file,label,confidence,unfamiliar,error", "1.png,cat,0.9,false,")
    assert labels_by_split(tmp_path) == {"train": [None]}


def test_a_table_that_cuts_across_the_folders_stops_and_both_cures_work(tmp_path):
    tree(tmp_path, "may/1.png", "may/2.png", "june/3.png", "june/4.png")
    table = write_table(tmp_path / "labels.csv", "file,label", "1,cat", "2,dog", "3,cat", "4,dog")
    with pytest.raises(RegraftError, match=r"add --labels .*labels\.csv.*move the table out"):
        training(tmp_path)
    assert training(tmp_path, table).classes == tuple(PETS)
    table.unlink()
    assert training(tmp_path).classes == ("june", "may")


def test_tables_beside_class_folders_add_splits_or_stop(tmp_path):
    tree(tmp_path, "cat/1.png", "cat/2.png", "dog/3.png")
    table = write_table(tmp_path / "fixed.csv", "file,label", "1,cat", "2,dog", "3,dog")
    with pytest.raises(RegraftError, match=r"2\.png lies in 'cat', and is labelled 'dog'"):
        training(tmp_path)
    table.unlink()
    write_table(tmp_path / "train.txt", "cat/1.png", "dog/3.png")
    write_table(tmp_path / "test.txt", "cat/2.png")
    assert labels_by_split(tmp_path) == {"train": PETS, "test": ["cat"]}


def test_captions_beside_class_folders_are_not_labels(tmp_path):
    tree(tmp_path, *two_classes("."))
    write_table(tmp_path / "metadata.csv", "file_name,text", "cat/1.png,a cat on a mat", "dog/1.png,a dog in fog")
    assert (labels_by_split(tmp_path), list(skipped(tmp_path))) == ({"train": PETS}, ["metadata.csv"])


@pytest.mark.parametrize("data", [two_classes("."), two_classes("train", "test"), two_classes("wrapper")])
def test_an_unrelated_deep_folder_beside_the_data_stops_nothing(tmp_path, data):
    expected = labels_by_split(tree(tmp_path, *data))
    (deep := tmp_path.joinpath("backup", *"d" * 80)).mkdir(parents=True)
    (deep / "notes.txt").write_text("hello")
    assert (labels_by_split(tmp_path), holds_objects(tmp_path)) == (expected, False)


def test_a_public_test_split_is_the_one_with_labels(tmp_path):
    tree(tmp_path, "train/good/1.png", "test_public/good/1.png", "test_public/bad/1.png", "test_private/1.png")
    assert labels_by_split(tmp_path) == {"train": ["good"], "test": ["bad", "good"]}
    assert list(skipped(tmp_path)) == ["test_private"]
