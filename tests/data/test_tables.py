"""Label tables as people and programs save them."""

import json
import os
import sys
import unicodedata
from pathlib import Path

import pytest
from helpers import save

from regraft import RegraftError
from regraft.data.sources import open_images, open_splits
from regraft.data.tables.columns import Columns

EXPECTED = {"a.png": "007", "b.v2.png": "NA", "é.png": "None"}


@pytest.fixture
def labelled(tmp_path):
    for name in ("a.png", "sub/b.v2.png", unicodedata.normalize("NFD", "é.png")):
        save(tmp_path / "photos" / name)

    def read(content, name="labels.csv", **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        images = open_splits(tmp_path / "photos", tmp_path / name, Columns(**columns))["train"]
        read.skipped = images.skipped
        return {Path(item.name).name: label for item, label in zip(images.items, images.class_names(), strict=True)}

    return read


@pytest.mark.parametrize(
    "content",
    [
        "file,label\na.png,007\nsub/b.v2.png,NA\né.png,None\n",
        "\ufeffFile Name;Class\r\na.png;007\r\n;\r\n\r\nsub\\b.v2.png;NA\r\né.png;None",
        "LABEL\tIMAGE\n007\ta\nNA\tb.v2\nNone\té\n",
        'My photos, spring\n\n file , label ,,\n a.png , "007" ,,\nb.v2.png, NA\né.png,None\n,,\n',
        "sep=;\nfile;label;note\na.png;007\0;x, y\nb.v2.png;NA\né.png;None;\n",
        "file,species\rphotos/a.png,007\rC:\\Users\\me\\photos\\sub\\b.v2.png,NA\r./é.png,None\r",
        "id,file,label\n1,A.PNG,007\n2,a.png,007\n3,a,\nid,file,label\n4,b.v2.png,NA\n5,é.png,None\n",
    ],
)
def test_tables_as_people_save_them(labelled, content):
    assert labelled(content) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '[\n{"file": "a.png", "label": "x"}\n]'),
        ("a.json", '{"classes": ["w", "x"], "labels": {"a": "1"}}'),
        ("a.json", '[{"data": {"image": "a"}, "annotations": [{"result": [{"value": {"choices": ["x"]}}]}]}]'),
        ("a.csv", "file,label\na.png,x\nTotal,1"),
    ],
)
def test_untidy_exports_and_a_row_of_totals(labelled, name, content):
    assert labelled(content, name=name) == {"a.png": "x"}


def test_columns_can_be_chosen(labelled):
    content = "shot,kind,grade\na.png,x,007\nb.v2.png,x,NA\né.png,x,None\n"
    assert labelled(content, image="shot", label="Grade") == EXPECTED


def test_empty_labels_missing_files_and_images_without_a_row(labelled):
    assert labelled("file,label\na.png,\ngone.png,x\né.png,x\n") == {"a.png": None, "é.png": "x", "gone.png": "x"}
    assert [(Path(file).name, reason) for file, reason in labelled.skipped] == [
        ("b.v2.png", "has no row in labels.csv")
    ]


def test_files_are_found_under_the_folder_and_then_beside_the_table(labelled, tmp_path):
    save(tmp_path / "a.png"), save(tmp_path / "extra" / "c.png")
    assert labelled("file,label\na.png,x\nextra/c,y\n") == {"a.png": "x", "c.png": "y"}
    assert "a.png" not in [Path(file).name for file, _ in labelled.skipped]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label\né.png,x\n".encode("cp1252"), "save as CSV UTF-8"),
        ("file,label\na.png,x\n".encode("utf-16"), "save as CSV UTF-8"),
        ("a.png,x\né.png,y\n", "'a.png', 'x'.*--image-column"),
        ("file,kind,grade\na.png,x,y\n", "'file', 'kind', 'grade'.*--label-column"),
        ("file,label,class\na.png,x,y\n", "unclear"),
        ("file,label\na.png,x\na,y\n", "as 'x' on line 2 and as 'y' on line 3"),
        ("file,label\na.png,cat, black\n", "Line 2 .* 3 cells"),
        ('file,label\na.png,"x\né.png,y\n', "Close its quote"),
        ("file,label\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_ambiguous_tables_stop(labelled, content, message):
    with pytest.raises(RegraftError, match=message):
        labelled(content)


def test_spreadsheets_and_names_with_several_matches_stop(labelled, tmp_path):
    with pytest.raises(RegraftError, match="save as CSV UTF-8"):
        labelled(b"PK", name="labels.xlsx")
    save(tmp_path / "photos" / "other" / "b.v2.png")
    with pytest.raises(RegraftError, match="could mean"):
        labelled("file,label\nb.v2.png,x\n")


def test_too_large_a_table_is_refused_unread(tmp_path):
    with (tmp_path / "vast.csv").open("wb") as file:
        file.truncate(5_000_000_000)
    with pytest.raises(RegraftError, match="5,000,000,000 bytes; the limit is 4,000,000,000"):
        open_splits(tmp_path / "vast.csv")


def test_roboflow_tables_are_found_unasked(tmp_path):
    for name in "abc":
        save(tmp_path / "train" / f"{name}.png")
    table = tmp_path / "train" / "_classes.csv"
    table.write_text("filename, Late stage, photo\na.png, 1, 0\nb.png, 0, 1\nc.png, 0, 0\n")
    assert open_splits(tmp_path)["train"].class_names() == ["Late stage", "photo", None]
    table.write_text("filename, x, y\na.png, 1, 1\n")
    with pytest.raises(RegraftError, match="--task multilabel"):
        open_splits(tmp_path)["train"].for_classification()


def test_a_table_over_split_folders_keeps_the_test_images_apart(tmp_path):
    save(tmp_path / "train" / "a.png"), save(tmp_path / "test" / "b.png")
    (tmp_path / "labels.csv").write_text("file,label\na,x\nb,y\n")
    assert {name: split.classes for name, split in open_splits(tmp_path / "labels.csv").items()} == {
        "train": ("x",),
        "test": ("y",),
    }


@pytest.mark.parametrize(
    "form",
    [
        "/home/anna/old/{}",
        "s3://bucket/2024/{}",
        "https://example.com/media/{}?signature=a/b",
        "/data/local-files/?d=shots/{}",
    ],
)
def test_paths_as_another_machine_knew_them(labelled, form):
    names = ["a.png", "sub/b.v2.png", "é.png" if form.startswith("/home") else "%C3%A9.png"]
    rows = [f"{form.format(name)},{label}" for name, label in zip(names, EXPECTED.values(), strict=True)]
    assert labelled("\n".join(["file,label", *rows])) == EXPECTED


def test_a_missing_file_is_not_taken_for_its_namesake_in_another_folder(tmp_path):
    save(tmp_path / "cat" / "1.png"), save(tmp_path / "dog" / "2.png")
    (tmp_path / "labels.csv").write_text("file,label\n/old/dog/1.png,dog\n/old/dog/2.png,dog\nfox/2.png,dog\n")
    names = [item.name for item in open_splits(tmp_path / "labels.csv")["train"].items]
    assert names == [str(tmp_path / "dog" / "2.png"), "/old/dog/1.png"]


def test_a_table_of_other_images_stops_and_naming_their_folder_works(tmp_path):
    save(tmp_path / "photos" / "1.png"), (tmp_path / "tables").mkdir()
    (table := tmp_path / "tables" / "mine.csv").write_text("file,label\n1.png,x\n")
    with pytest.raises(RegraftError, match=r"None of the images.*'1\.png'.*--labels"):
        open_splits(table)
    assert open_splits(tmp_path / "photos", table)["train"].classes == ("x",)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf_8_is_found_as_predict_spells_it(tmp_path):
    path = save(tmp_path / os.fsdecode(b"f\xfcr") / os.fsdecode(b"caf\xe9.png"))
    (tmp_path / "out.csv").write_text(f"file,label\n{open_images(path).items[0].name},x\n")
    assert [item.content() for item in open_splits(path.parent, tmp_path / "out.csv")["train"].items] == [str(path)]


@pytest.fixture
def split_sizes(tmp_path):
    def read(column, values, **columns):
        rows = [f"{save(tmp_path / f'{n}.png').name},x,{value}" for n, value in enumerate(values.split("/"))]
        (tmp_path / "labels.csv").write_text("\n".join([f"file,label,{column}", *rows]))
        splits = open_splits(tmp_path / "labels.csv", None, Columns(**columns))
        return {name: len(images) for name, images in splits.items()}

    return read


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("Usage", "Training/PublicTest/PrivateTest", {"train": 1, "test": 2}),
        ("whatever", "TRAIN/dev/train", {"train": 2, "validation": 1}),
        ("split", "//test", {"train": 2, "test": 1}),
        ("is_training_image", "1/1/0", {"train": 2, "test": 1}),
        ("test", "no/no/yes", {"train": 2, "test": 1}),
        ("vehicle", "train/bus/car", {"train": 3}),
        ("status", "valid/valid/valid", {"train": 3}),
        ("is_valid", "1/1/1", {"train": 3}),
    ],
)
def test_splits_in_a_column(split_sizes, column, values, expected):
    assert split_sizes(column, values) == expected


def test_columns_of_folds_or_unknown_splits_stop_and_their_cures_work(split_sizes):
    with pytest.raises(RegraftError, match=r"'split'.*holds '0', '1'.*Write train, val or test"):
        split_sizes("split", "0/0/1")
    assert split_sizes("split", "train/train/test") == {"train": 2, "test": 1}
    with pytest.raises(RegraftError, match=r"'kfold'.*holds folds.*add a column 'split'"):
        split_sizes("kfold", "0/1/2")
    assert split_sizes("kfold,split", "0,/1,/2,test") == {"train": 2, "test": 1}
    assert split_sizes("kfold", "0/1/2", group="kfold") == {"train": 3}


def test_an_image_in_two_splits_stops(labelled):
    with pytest.raises(RegraftError, match="both the train and the test split, on line 2 and line 3"):
        labelled("file,label,split\na.png,x,train\na.png,x,test\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"file": "a.png"}\n{"file"\n', "Line 2 .* not valid JSON"),
        ("a.jsonl", "1", "Line 1 .* is not like"),
        ("a.json", "7", "unclear"),
        ("a.json", '{"classes": ["x"], "labels": {"a": "n/a"}}', "label 'n/a', but names only 1"),
        ("a.json", '{"classes": ["x"], "labels": {"a": 3}}', "label '3', but names only 1"),
        ("a.json", '{"labels": {"a": [{"label": "x", "bounding_box": [0, 0, 1, 1]}]}}', "export it as COCO"),
        ("a.xml", '<annotations><image name="a.png"><box label="x"/></image></annotations>', "export it as COCO"),
        ("a.xml", "<annotations>", "not valid XML"),
        ("a.xls", "", "save as CSV UTF-8"),
    ],
)
def test_faulty_exports_stop(labelled, name, content, message):
    with pytest.raises(RegraftError, match=message):
        labelled(content, name=name)


def test_label_studio_skips_cancelled_work_and_predictions(labelled):
    def answer(*choices, **details):
        return {"result": [{"type": "choices", "from_name": "kind", "value": {"choices": choices}}], **details}

    tasks = [
        {"data": {"image": "a.png"}, "annotations": [answer("z", was_cancelled=True), answer("y", "x")]},
        {"data": {"image": "é.png"}, "annotations": [], "predictions": [answer("x")]},
    ]
    assert labelled(json.dumps(tasks), name="export.json") == {"a.png": '["x", "y"]', "é.png": None}
    export = (
        "annotation_id,annotator,created_at,id,image,lead_time,kind\n1,1,2024,1,/data/upload/1/0a1b2c3d-a.png,2,x\n"
    )
    assert labelled(export) == {"a.png": "x"}


def test_one_hot_tables_with_stray_cells_and_other_columns(labelled):
    rows = ["a.png,1e0,0", "b.v2.png,0,1.00", "é.png,1,"]
    expected = {"a.png": "x", "b.v2.png": "y", "é.png": "x"}
    assert labelled("\n".join(["image,x,y,notes", rows[0] + ",blurred", *rows[1:]])) == expected
    with pytest.raises(RegraftError, match=r"Line 8 .* holds '4' where 0 or 1 belongs"):
        labelled("\n".join(["image,x,y", *rows, *rows, "Total,4,2"]))
    with pytest.raises(RegraftError, match=r"--label-column.*If 'x', 'y' mark the classes.*delete 'site'"):
        labelled("\n".join(["image,x,y,site", *(f"{row},{site}" for row, site in zip(rows, "ppq", strict=True))]))
    assert labelled("\n".join(["image,x,y", *rows])) == expected


def test_a_table_in_a_folder_of_labels_looks_above_it_only_for_a_folder_of_images(tmp_path):
    save(tmp_path / "labels" / "1.png"), save(tmp_path / "holiday" / "1.png")
    (table := tmp_path / "labels" / "all.csv").write_text("file,label\n1.png,x\n")
    assert open_splits(table)["train"].skipped == ()
    table.write_text(f"file,label\n{save(tmp_path / 'images' / '2.png').name},x\n")
    assert open_splits(table)["train"].items[0].content() == str(tmp_path / "images" / "2.png")
