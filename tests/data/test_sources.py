"""Folders, Parquet and what Python programs hold."""

import io
import json
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import save, striped_set
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

from regraft import RegraftError
from regraft.data.copies.duplicates import duplicate_groups, joint_groups, warn_of_conflicts
from regraft.data.folds import hold_out, sample_by_class
from regraft.data.sources import open_images, open_splits
from regraft.data.store import build_store
from regraft.data.tables.columns import Columns
from regraft.pipeline.reading import furthest_split
from regraft.tasks.whole_image.entry import CLASSIFICATION


def tree(root, *names):
    for name in names:
        save(root / name, format="PNG")
    return root


def listing(images):
    return [(Path(item.name).name, name) for item, name in zip(images.items, images.class_names(), strict=True)]


def training(*arguments):
    return open_splits(*arguments)["train"].for_classification()


def test_litter_is_ignored_silently_and_the_rest_is_listed(tmp_path):
    litter = ("a/._1.png", "a/.ipynb_checkpoints/1.png", "__MACOSX/a/1.png", "a/Thumbs.db", ".git/x.png")
    tree(tmp_path, "a/1.png", "b/2.JPG", "b/no_extension", "loose.png", *litter)
    (tmp_path / "empty").mkdir()
    (tmp_path / "a" / "notes.txt").write_text("hello")
    images = training(tmp_path)
    assert listing(images) == [("1.png", "a"), ("2.JPG", "b"), ("no_extension", "b")]
    assert {Path(file).name for file, _ in images.skipped} == {"empty", "notes.txt", "loose.png"}


def test_nested_folders_and_links(tmp_path):
    root = tree(tmp_path / "data", "a/deep/er/1.png", "b/2.png")
    (root / "b" / "more").symlink_to(tree(tmp_path / "elsewhere", "3.png"))
    (root / "a" / "deep" / "up").symlink_to(root)
    (root / "a" / "deep" / "round").symlink_to(root / "a")
    (root / "itself").symlink_to(root / "itself")
    assert listing(training(root)) == [("1.png", "a"), ("2.png", "b"), ("3.png", "b")]


def test_too_deep_a_folder_is_refused(tmp_path):
    with pytest.raises(RegraftError, match="65 levels of folders; the limit is 64"):
        training(tree(tmp_path, "a/" * 70 + "1.png"))


def test_split_folders(tmp_path):
    tree(tmp_path, "Train/a/1.png", "valid/a/2.png", "test/a/3.png", "unlabelled/4.png")
    assert {split: listing(images) for split, images in open_splits(tmp_path).items()} == {
        "train": [("1.png", "a")],
        "validation": [("2.png", "a")],
        "test": [("3.png", "a")],
        "unlabelled": [("4.png", None)],
    }
    assert listing(open_splits(tmp_path)[furthest_split(CLASSIFICATION, open_splits(tmp_path))]) == [("3.png", "a")]
    assert len(open_images(tmp_path)) == 4


def test_train_may_be_a_class_but_splits_beside_other_folders_stop(tmp_path):
    assert training(tree(tmp_path, "train/1.png", "bus/2.png")).classes == ("bus", "train")
    with pytest.raises(RegraftError, match="beside bus"):
        training(tree(tmp_path, "test/3.png"))


def test_class_names(tmp_path, caplog):
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    images = training(
        tree(tmp_path, *(f"{name}/1.png" for name in ("10", "2", "1", "Cat", "cat", composed, decomposed)))
    )
    assert images.classes == ("1", "2", "10", composed, "Cat")
    assert "'cat' as 'Cat'" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"), [(["a/1.png"], "at least two"), (["1.png"], "--labels"), ([], "no images")]
)
def test_too_few_classes_stop(tmp_path, names, message):
    with pytest.raises(RegraftError, match=message):
        training(tree(tmp_path, *names))


def test_copies_are_grouped_and_reported(tmp_path, caplog):
    same = np.full((8, 8, 3), 7, np.uint8)
    for name in ("train/a/1.png", "train/b/2.bmp", "test/a/3.png"):
        save(tmp_path / name, same)
    copies = [f"train/{folder}/x_jpg.rf.{digit * 32}.png" for folder, digit in ("a1", "a2", "b3")]
    train, test = (build_store(open_splits(tree(tmp_path, *copies))[split], 8) for split in ("train", "test"))
    first, copy, other_copy, twin, namesake = groups = duplicate_groups(train)
    assert (first, copy) == (twin, other_copy)
    assert len({first, copy, namesake}) == 3
    warn_of_conflicts(train, groups)
    assert "2.bmp" in caplog.messages[0]
    train_groups, test_groups = joint_groups(train, test)
    assert test_groups.tolist() == [train_groups[0]]


@pytest.mark.parametrize("seed", range(5))
def test_holding_out_keeps_groups_whole_and_every_class_in_training(seed):
    labels, groups = np.array([0] * 20 + [1] * 4 + [2] * 2), np.arange(26) // 2
    kept, held = hold_out(labels, groups, 0.2, seed)
    assert not set(groups[kept]) & set(groups[held])
    assert np.bincount(labels[held], minlength=3).tolist() == [4, 2, 0]


def test_a_sample_is_even_and_drops_classes_before_it_starves_them():
    uneven, many = np.repeat([0, 1, 2], [100, 100, 4]), np.repeat(np.arange(50), 10)
    assert np.bincount(uneven[sample_by_class(uneven, 24)]).tolist() == [10, 10, 4]
    assert np.unique(many[sample_by_class(many, 80)], return_counts=True)[1].tolist() == [8] * 10


def png(value):
    file = io.BytesIO()
    Image.new("L", (4, 4), value).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": "same.png"}


def write_shard(path, images, labels, names=("zebra", "ant"), column="label"):
    metadata = names and {"huggingface": json.dumps({"info": {"features": {column: {"names": names}}}})}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"image": images, column: labels}, metadata=metadata), path, row_group_size=2)
    return path


def greys(images):
    return build_store(images, 8).take(np.arange(len(images)))[:, 0, 0, 0].tolist()


def test_parquet_shards_splits_names_and_unlabelled_rows(tmp_path):
    save(tmp_path / "data" / "z" / "beside.png", np.full((4, 4), 5, np.uint8))
    write_shard(tmp_path / "data/train-00000-of-00002.parquet", [png(1), png(2), png(3)], [0, 1, -1])
    write_shard(
        tmp_path / "data/train-00001-of-00002.parquet", [png(4), {"bytes": None, "path": "z/beside.png"}], [None, 0]
    )
    write_shard(tmp_path / "data/test-00000-of-00001.parquet", [png(6)], [1])
    splits = open_splits(tmp_path)
    assert splits["train"].class_names() == ["zebra", "ant", None, None, "zebra"]
    assert (greys(splits["train"]), greys(splits["test"])) == ([1, 2, 3, 4, 5], [6])


def test_parquet_with_other_columns(tmp_path):
    save(tmp_path / "a.png", np.full((4, 4), 5, np.uint8))
    save(tmp_path / "b.png", np.full((4, 4), 5, np.uint8))
    paths = training(write_shard(tmp_path / "paths.parquet", ["a.png", "b.png"], [10, 2], names=None))
    assert (paths.classes, greys(paths)) == (("2", "10"), [5, 5])
    fine = write_shard(tmp_path / "fine.parquet", [png(1), png(2)], [0, 1], column="fine_label")
    with pytest.raises(RegraftError, match=r"'fine_label'.*--label-column"):
        training(fine)
    assert training(fine, None, Columns(label="fine_label")).class_names() == ["zebra", "ant"]
    assert len(open_images(fine)) == 2


def test_faulty_parquet_is_named(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    with pytest.raises(RegraftError, match=r"cut\.parquet cannot be read"):
        training(tmp_path / "cut.parquet")
    with pytest.raises(RegraftError, match="label '7', but names only 2"):
        training(write_shard(tmp_path / "range.parquet", [png(1)], [7]))
    with pytest.raises(RegraftError, match=r'\["ant", "zebra"\].*--task multilabel'):
        training(write_shard(tmp_path / "lists.parquet", [png(1)], [[0, 1]]))


def test_every_python_form_gives_the_same_store(tmp_path):
    images, labels = striped_set(2)
    paths = [save(tmp_path / str(label) / f"{n}.png", images[n]) for n, label in enumerate(labels)]
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    forms = [
        (tmp_path,),
        (paths, labels),
        (images, labels),
        (tensors, torch.from_numpy(labels)),
        ([Image.fromarray(image) for image in images], labels.astype(float).tolist()),
        (TensorDataset(tensors, torch.from_numpy(labels)),),
        (Subset(ImageFolder(tmp_path), range(6)),),
        ([{"image": image, "label": label} for image, label in zip(images, labels, strict=True)],),
        (zip(images, labels, strict=True),),
    ]
    assert len({build_store(training(*form), 16).fingerprint() for form in forms}) == 1


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (np.zeros((3, 8, 8)), [0, 1], "3 images and 2 labels"),
        (np.zeros((2, 64)), [0, 1], "Reshape"),
        (np.zeros((2, 8, 8)), np.ones((2, 2, 2)), "one name or number"),
        (np.zeros((2, 8, 8)), ["a" * 501, "b"], "501 characters; the limit is 500"),
        (7, None, "Cannot read images"),
        ("no/such/folder", None, "does not exist"),
    ],
)
def test_faulty_python_input(data, labels, message):
    with pytest.raises(RegraftError, match=message):
        training(data, labels)
