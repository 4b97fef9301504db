"""Labels as cell text: lists, numbers, groups and look-alikes, from tables and from Python."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import save
from PIL import Image as Pillow

from regraft import RegraftError
from regraft.data.image_set import ImageSet
from regraft.data.images.items import FileItem
from regraft.data.sources import describe, open_images, open_splits, with_groups
from regraft.data.tables.columns import Columns
from regraft.data.tables.label_cells import listed_tags, tags_cell

PIXELS = np.zeros((3, 8, 8, 3), np.uint8)
A, B, BOTH, NONE = '["a"]', '["b"]', '["a", "b"]', "[]"


@pytest.fixture
def folder(tmp_path):
    for number in (1, 2, 3):
        save(tmp_path / "photos" / f"{number}.png")
    return tmp_path / "photos"


def cells(data, labels=None, **columns):
    return open_splits(data, labels, Columns(**columns))["train"].class_names()


def table(folder, text, name="labels.csv"):
    (folder.parent / name).write_text(text)
    return folder.parent / name


def named(*labels):
    return ImageSet.of("here", [FileItem(f"{n}.png") for n in range(len(labels))], labels)


def test_a_list_has_one_spelling():
    assert tags_cell(["b10", "é", "b2", " b2", ""]) == '["b2", "b10", "é"]'
    assert [listed_tags(cell) for cell in ("[]", "['a', 2]", '{"choices": ["a"]}')] == [[], ["a", "2"], ["a"]]
    assert [listed_tags(cell) for cell in ("a", "[draft]", "[[1]]", "(1)", "[" * 9999 + "]")] == [None] * 5


@pytest.mark.parametrize(
    ("text", "several", "expected"),
    [
        ('file,label\n1,"[""b"",""a""]"\n2,a\n3,\n', False, ['["b","a"]', "a", None]),
        ("file,a,b\n1,1,1\n2,TRUE,0\n3,0,0\n", False, [BOTH, A, NONE]),
        ("file,a,b\n1,0,1\n2,1,0\n3,0,0\n", False, ["b", "a", None]),
        ("file,a,b\n1,0,1\n2,1,0\n3,0,0\n", True, [B, A, NONE]),
        ("file,label\n1,b\n1,a\n2,a\n3,\n", True, [BOTH, "a", NONE]),
        ("file,labels,unfamiliar,error,p_a\n1,a;b,false,,1\n2,,false,,0\n3,,,cut,\n", True, ["a;b", NONE, None]),
        ("file,label,confidence,unfamiliar,error\n1,a,0.9,false,\n2,b,1,true,\n3,,,,cut\n", False, ["a", "b", None]),
        ("file;value;low;high\n1;0.123456789012;0;1\n2;-1;0;1\n3;1,5;0;1\n", False, ["0.123456789012", "-1", "1,5"]),
        ("file,label\n1,polar\xa0bear\n2,polar  bear\n3,polar bear\u200b\n", False, ["polar bear"] * 3),
    ],
)
def test_cells_of_tables(folder, text, several, expected, caplog):
    assert (cells(folder, table(folder, text), several_labels=several), caplog.messages) == (expected, [])


def test_a_split_without_labels_does_not_become_images_without_tags(folder):
    labels = table(folder, "file,label,split\n1,a,train\n2,,train\n3,,test\n")
    splits = open_splits(folder, labels, Columns(several_labels=True))
    assert (splits["train"].class_names(), splits["test"].class_names()) == (["a", NONE], [None])


def test_several_ones_in_one_split_make_tags_of_all(tmp_path):
    for split, row in (("train", "1,1"), ("test", "0,0")):
        save(tmp_path / split / "1.png"), save(tmp_path / split / "2.png")
        (tmp_path / split / "_classes.csv").write_text(f"filename,a,b\n1.png,{row}\n2.png,1,0\n")
    assert [images.class_names() for images in open_splits(tmp_path).values()] == [[BOTH, A], [NONE, A]]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([["b", "a"], {"a"}, []], [BOTH, A, NONE]),
        (torch.tensor([[1.0, 1], [0, 1], [0, 0]]), ['["0", "1"]', '["1"]', NONE]),
        (np.eye(3)[::-1], ["2", "1", "0"]),
        (np.array([[4], [5], [-1]]), ["4", "5", None]),
        (np.array([-1, 0.1, 1e-12]), ["-1", "0.1", "1e-12"]),
        (pd.Series(["a", pd.NA, "b"], index=[2, 0, 1], dtype="string"), ["a", None, "b"]),
        (pd.Series([1, None, 2]), ["1", None, "2"]),
        (pl.Series([["a"], None, ["b", "a"]]), [A, None, BOTH]),
        (pd.DataFrame({"a": [1, 1, 0], "b": [1, 0, 0]}), [BOTH, A, NONE]),
    ],
)
def test_cells_of_python_labels(labels, expected):
    assert cells(PIXELS, labels) == expected


def test_data_frames_of_paths_or_images(folder):
    paths = sorted(folder.iterdir())
    frame = pd.DataFrame({"path": paths, "label": pd.array([3, pd.NA, 4], "Int64")})
    assert cells(frame) == cells(folder, frame) == ["3", None, "4"]
    assert [item.name for item in open_images(frame[::-1]).items] == list(map(str, paths[::-1]))
    assert cells(frame[["path"]], ["a", "b", "c"]) == ["a", "b", "c"]
    assert cells(pd.DataFrame({"image": list(PIXELS), "label": ["a", "b", None]})) == ["a", "b", None]
    assert cells(folder, pd.Series({"3.png": "c", "1.png": "a"})) == ["a", "c"]
    bare = pl.DataFrame({"file": ["1.png", "2.png"], "label": ["a", "b"]})
    with pytest.raises(RegraftError, match="Give the folder that holds them"):
        cells(bare)
    assert cells(folder, bare) == ["a", "b"]


class ClassLabel:
    names = ("zebra", "ant")


class Image:
    pass


class Value:
    pass


class Dataset:
    """As much of a Hugging Face dataset as regraft asks for."""

    def __init__(self, labels):
        self.features = {"scan": Image(), "label": ClassLabel(), "patient": Value()}
        self.by_column = {"label": labels, "patient": [7] * len(labels)}

    def __len__(self):
        return len(self.by_column["label"])

    def __getitem__(self, key):
        return self.by_column[key] if isinstance(key, str) else {"scan": Pillow.new("L", (4, 4), key)}


def test_hugging_face_datasets():
    splits = open_splits({"train": Dataset([1, 0, -1]), "test": Dataset([[0, 1]])}, None, Columns(group="patient"))
    assert [images.class_names() for images in splits.values()] == [["ant", "zebra", None], ['["ant", "zebra"]']]
    assert [(item.content().getpixel((0, 0)), item.group) for item in splits["train"].items][2] == (2, "7")
    assert len(open_images(Dataset([0, 1]))) == 2


@pytest.mark.parametrize("kind", ["csv", "xlsx", "jsonl", "parquet", "embedded", "frame"])
def test_groups_from_every_kind_of_table(folder, kind):
    frame = pd.DataFrame({"file": ["1.png", "2.png", "3.png"], "label": list("aba"), "Patient": [7, None, 8]})
    frame = frame.astype({"Patient": "Int64"})
    path = folder.parent / f"labels.{kind.replace('embedded', 'parquet')}"
    if kind == "embedded":
        frame["file"] = [(folder / name).read_bytes() for name in frame["file"]]
    writers = {
        ".csv": lambda: frame.to_csv(path),
        ".xlsx": lambda: frame.to_excel(path),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(path),
    }
    writers.get(path.suffix, str)()
    data = {"frame": (folder, frame), "embedded": (path, None)}.get(kind, (folder, path))
    assert [item.group for item in open_splits(*data, Columns(group="patient"))["train"].items] == ["7", "", "8"]


def test_groups_for_images_in_memory():
    images = open_splits(PIXELS, list("aba"))["train"]
    assert [item.group for item in images.items] == [""] * 3
    assert [item.group for item in with_groups(images, np.array([1, np.nan, 2])).items] == ["1", "", "2"]
    with pytest.raises(RegraftError, match="3 images and 2 groups"):
        with_groups(images, [1, 2])


def test_parquet_keeps_numbers_and_names_lists(tmp_path):
    Pillow.new("L", (4, 4)).save(file := io.BytesIO(), "PNG")
    images = [file.getvalue()] * 3
    pq.write_table(pa.table({"image": images, "value": [-1, 2, None]}), tmp_path / "numbers.parquet")
    assert cells(tmp_path / "numbers.parquet") == ["-1", "2", None]
    features = {"labels": {"feature": {"names": ["b", "a"], "_type": "ClassLabel"}, "_type": "List"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"image": images, "labels": [[0, 1], [1], []]}, metadata=metadata), tmp_path / "t.parquet")
    assert cells(tmp_path / "t.parquet") == [BOTH, A, NONE]


def test_empty_rows_are_counted_but_not_skipped(folder):
    labels = table(folder, "file,label,note\n1,a,x\n2,,\n")
    splits = open_splits(folder, labels)
    assert describe(splits) == (
        "Read as a table (labels.csv: images in 'file', labels in 'label'): "
        "2 training images (1 of them without a label).\nNot used: column 'note'."
    )
    assert [Path(file).name for file, _ in splits["train"].labelled().skipped] == ["3.png"]
    assert open_splits(folder, labels, unlabelled_too=True)["train"].labelled().skipped == ()


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["no_dog", "No dog"], "'no_dog' (1) and 'No dog' (1)"),
        (["daisy"] * 5 + ["rose"] * 5 + ["diasy"], "'diasy' (1) and 'daisy' (5)"),
        (["polar bear", "brown bear", "bear", "hot dog", "dog"] * 3, None),
        (["cat", "car", "bat"] * 5 + ["class 1"] * 5 + ["class 2"], None),
        (list("0123456789") * 2, None),
        (["1-2", "12", "-1", "1", "A+", "A-", "A"], None),
    ],
)
def test_names_that_are_nearly_alike_are_kept_apart_and_named(labels, warning, caplog):
    assert len(named(*labels).for_classification().classes) == len(set(labels))
    assert [warning in message for message in caplog.messages] == [True] if warning else not caplog.messages


def test_the_limit_on_classes_spares_numbers_and_tags():
    numbers = named(*map(str, range(100_001)))
    with pytest.raises(RegraftError, match="100,001 classes; the limit is 100,000"):
        numbers.for_classification()
    assert len(listed_tags(named(tags_cell(map(str, range(200)))).classes[0])) == 200


def test_an_unreadable_image_empties_a_class_but_not_a_number():
    images = named("10", "20", "35", "40", "50").as_cells()
    assert len(images.without_unreadable({0: "cut"})) == 4
    with pytest.raises(RegraftError, match="No image of the class 10"):
        images.for_classification().without_unreadable({0: "cut"})


def test_a_stored_class_with_a_no_break_space_still_matches():
    assert named("polar\xa0bear").labels_among(["cat", "polar\xa0bear"]).tolist() == [1]
