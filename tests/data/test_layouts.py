"""Any set of images, written in any layout, reads back as the same images, labels and splits."""

import csv
import io
import json
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from regraft.data.sources import open_splits


class Photo(NamedTuple):
    number: int  # its grey value, by which it is known again
    name: str
    label: str
    split: str

    @property
    def content(self):
        Image.new("L", (2, 2), self.number).save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_all(folder, photos):
    for photo in photos:
        put(folder / photo.name, photo.content)
    return folder


def csv_text(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def by_split(photos):
    return {split: [p for p in photos if p.split == split] for split in dict.fromkeys(p.split for p in photos)}


def classes_of(photos):
    return sorted({photo.label for photo in photos})


def records(folder, photos, spelt):
    return [{"file": str(folder / p.name), "label": p.label, "split": spelt[p.split]} for p in photos]


def split_folders(root, photos, spelt):
    for photo in photos:
        put(root / spelt[photo.split] / photo.label / photo.name, photo.content)
    return (root,)


def wrapped_twice(root, photos, spelt):
    for photo in photos:
        put(root / "archive" / spelt[photo.split] / spelt[photo.split] / photo.label / photo.name, photo.content)
    return (root,)


def splits_inside_classes(root, photos, spelt):
    for photo in photos:
        put(root / photo.label / spelt[photo.split] / photo.name, photo.content)
    return (root,)


def splits_beside_classes(root, photos, spelt):
    for photo in photos:
        folder = root if photo.split == "train" else root / photo.split
        put(folder / photo.label / photo.name, photo.content)
    return (root,)


def csv_from_windows(root, photos, spelt):
    rows = [(f"D:\\old disk\\{p.name}", p.label, spelt[p.split]) for p in photos]
    text = csv_text([("My photos",), ("File Name", "Class", "Subset"), *rows], delimiter=";")
    return put_all(root / "images", photos), put(root / "labels.csv", "\ufeff" + text)


def csv_with_flags(root, photos, spelt):
    rows = [(os.path.splitext(p.name)[0], p.label, p.split == "validation", int(p.split == "test")) for p in photos]
    put_all(root / "images", photos)
    return (put(root / "all.csv", csv_text([("id", "breed", "is_valid", "is_test"), *rows])),)


def a_table_for_each_split(root, photos, spelt):
    put_all(root / "images", photos)
    for split, own in by_split(photos).items():
        put(root / f"{spelt[split]}.csv", csv_text([("image", "label"), *((p.name, p.label) for p in own)]))
    return (root,)


def workbook(root, photos, spelt):
    book = openpyxl.Workbook()
    for split, own in by_split(photos).items():
        sheet = book.create_sheet(split)
        for row in [("Graded in May",), (), ("Photo", "Category"), *((p.name, p.label) for p in own)]:
            sheet.append(row)
    book.save(put_all(root, photos) / "labels.xlsx")
    return root, root / "labels.xlsx"


def json_lines(root, photos, spelt):
    lines = map(json.dumps, records(put_all(root / "images", photos), photos, spelt))
    return (put(root / "labels.jsonl", "\n".join(lines)),)


def path_label_lines(root, photos, spelt):
    put_all(root / "images", photos)
    for split, own in by_split(photos).items():
        put(root / f"{split}.txt", "".join(f"images/{p.name} {p.label}\n" for p in own))
    return (root,)


def numbered_lines(root, photos, spelt):
    classes = classes_of(photos)
    put(root / "synsets.txt", "\n".join(classes))
    return path_label_lines(root, [p._replace(label=str(classes.index(p.label))) for p in photos], spelt)


def hugging_face_metadata(root, photos, spelt):
    for split, own in by_split(photos).items():
        for photo in own:
            put(root / spelt[split] / f"part_{photo.number % 2}" / photo.name, photo.content)
        rows = [{"file_name": f"part_{p.number % 2}/{p.name}", "label": p.label} for p in own]
        put(root / spelt[split] / "metadata.jsonl", "\n".join(map(json.dumps, rows)))
    return (root,)


def roboflow(root, photos, spelt):
    classes = classes_of(photos)
    for split, own in by_split(photos).items():
        rows = [(p.name, *(int(p.label == name) for name in classes)) for p in own]
        put(put_all(root / spelt[split], own) / "_classes.csv", csv_text([("filename", *classes), *rows]))
    return (root,)


def one_hot(root, photos, spelt):
    classes = classes_of(photos)
    rows = [(p.name, p.split, *(float(p.label == name) for name in classes)) for p in photos]
    return put_all(root / "images", photos), put(root / "truth.csv", csv_text([("image", "split", *classes), *rows]))


def label_studio(root, photos, spelt):
    for split, own in by_split(photos).items():
        tasks = [
            {
                "data": {"image": f"/data/upload/3/{p.number:08x}-{quote(p.name.replace(' ', '_'))}"},
                "annotations": [
                    {"result": [{"type": "choices", "from_name": "kind", "value": {"choices": [p.label]}}]}
                ],
            }
            for p in own
        ]
        put(put_all(root / spelt[split], own) / "project-3-at-2024.json", json.dumps(tasks))
    return (root,)


def cvat(root, photos, spelt):
    annotations = ElementTree.Element("annotations")
    for photo in photos:
        put(root / "images" / photo.split.title() / photo.name, photo.content)
        image = ElementTree.SubElement(annotations, "image", name=photo.name, subset=photo.split.title())
        ElementTree.SubElement(image, "tag", label=photo.label)
    put(root / "annotations.xml", ElementTree.tostring(annotations, "utf-8", xml_declaration=True))
    return (root,)


def datumaro(root, photos, spelt):
    classes = classes_of(photos)
    for split, own in by_split(photos).items():
        put_all(root / "images" / split, own)
        items = [
            {"image": {"path": p.name}, "annotations": [{"type": "label", "label_id": classes.index(p.label)}]}
            for p in own
        ]
        content = {"categories": {"label": {"labels": [{"name": name} for name in classes]}}, "items": items}
        put(root / "annotations" / f"{split}.json", json.dumps(content))
    return (root,)


def fiftyone_labels(root, photos, spelt):
    classes = classes_of(photos)
    for split, own in by_split(photos).items():
        put_all(root / spelt[split] / "data", own)
        labels = {os.path.splitext(p.name)[0]: classes.index(p.label) for p in own}
        put(root / spelt[split] / "labels.json", json.dumps({"classes": classes, "labels": labels}))
    return (root,)


def fiftyone_samples(root, photos, spelt):
    put_all(root / "data", photos)
    put(root / "metadata.json", json.dumps({"name": "mine", "sample_fields": []}))
    samples = [
        {"filepath": f"data/{p.name}", "tags": [p.split], "truth": {"_cls": "Classification", "label": p.label}}
        for p in photos
    ]
    put(root / "samples.json", json.dumps({"samples": samples}))
    return (root,)


def parquet_shards(root, photos, spelt):
    classes = classes_of(photos)
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": classes}}}})}
    for split, own in by_split(photos).items():
        columns = {"image": [{"bytes": p.content, "path": p.name} for p in own]}
        table = pa.table(columns | {"label": [classes.index(p.label) for p in own]}, metadata=metadata)
        pq.write_table(table, put(root / "data" / f"{spelt[split]}-00000-of-00001.parquet", b""))
    return (root,)


def parquet_views(root, photos, spelt):
    images = pa.array([photo.content for photo in photos], pa.binary_view())
    labels = pa.array([photo.label for photo in photos], pa.string_view())
    splits = pa.array([spelt[photo.split] for photo in photos]).dictionary_encode()
    pq.write_table(pa.table({"jpg": images, "label": labels, "split": splits}), root / "all.parquet")
    return (root / "all.parquet",)


def parquet_paths(root, photos, spelt):
    put_all(root / "images", photos)
    pl.DataFrame(records(Path("/another/machine"), photos, spelt)).write_parquet(root / "metadata.parquet")
    return (root,)


def pandas_frame(root, photos, spelt):
    return (pd.DataFrame(records(put_all(root, photos), photos, spelt)).sample(frac=1, random_state=0),)


def polars_frame_for_a_folder(root, photos, spelt):
    return put_all(root, photos), pl.DataFrame(records(Path(), photos, spelt))


LAYOUTS = [
    *(split_folders, wrapped_twice, splits_inside_classes, splits_beside_classes, csv_from_windows, csv_with_flags),
    *(a_table_for_each_split, workbook, json_lines, path_label_lines, numbered_lines, hugging_face_metadata, roboflow),
    *(one_hot, label_studio, cvat, datumaro, fiftyone_labels, fiftyone_samples, parquet_shards, parquet_views),
    *(parquet_paths, pandas_frame, polars_frame_for_a_folder),
]
SPELLINGS = [
    {"train": "train", "validation": "val", "test": "test"},
    {"train": "Training", "validation": "Validation", "test": "Testing"},
    {"train": "TRAIN_2017", "validation": "validSet", "test": "testset"},
    {"train": "train images", "validation": "valid", "test": "test-data"},
]
LABELS = ["007", "7", "NA", "None", "polar bear", "é", "猫", "a,b", "-1", "1.50", "it's", "test tube", "mask"]


@st.composite
def photo_sets(draw):
    classes = draw(st.lists(st.sampled_from(LABELS), min_size=2, max_size=4, unique=True))
    others = st.tuples(st.sampled_from(classes), st.sampled_from(["train", "validation", "test"]))
    entries = [(name, "train") for name in classes] + draw(st.lists(others, max_size=8))
    stems = st.sampled_from(["", "IMG ", "é", "a.b", "50% ", "#"])
    return [Photo(n, f"{draw(stems)}{n}.png", label, split) for n, (label, split) in enumerate(entries)]


def grey_value(item):
    content = item.content()
    with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content) as image:
        return image.getpixel((0, 0))


@pytest.mark.parametrize("write", LAYOUTS)
@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(photos=photo_sets(), spelt=st.sampled_from(SPELLINGS))
def test_any_set_reads_back_from_any_layout(tmp_path_factory, write, photos, spelt):
    splits = open_splits(*write(tmp_path_factory.mktemp("set"), photos, spelt))
    read = [
        (grey_value(item), label, split)
        for split, images in splits.items()
        for item, label in zip(images.items, images.labelled().class_names(), strict=True)
    ]
    assert sorted(read) == [(photo.number, photo.label, photo.split) for photo in photos]
    assert [skip for images in splits.values() for skip in images.skipped] == []
