"""Annotated objects are read as they were meant, in every layout, or the error says why not."""

import base64
import io
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import FILE, save
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import regraft
from regraft import RegraftError
from regraft.data.objects import masks
from regraft.data.objects.annotations import describe_scenes
from regraft.data.objects.sources import holds_objects, open_objects, open_objects_with_ids
from regraft.pipeline.reading import furthest_split
from regraft.tasks.detection.entry import DETECTION

WIDTH, HEIGHT = 100, 80
NAMES = ["cat", "dog", "sea lion"]
# The objects in each image of each split: a class number and a box.
SCENES = {
    "train": [[(0, (40, 20, 12, 48)), (2, (70, 50, 20, 10))], [(0, (5, 10, 30, 40))], []],
    "validation": [[(2, (60, 40, 30, 30))]],
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_images(folder, count, prefix=""):
    for number in range(count):
        save(folder / f"{prefix}{number}.png", np.full((HEIGHT, WIDTH, 3), number, np.uint8))


def triangle(x, y, width, height):
    return [x, y, x + width, y, x, y + height]


def plain(*box):
    return {"bbox": list(box)}


def outlined(*box):
    return {"bbox": list(box), "segmentation": [triangle(*box)]}


def write_coco(path, folder, scenes, file_name="{}.png", annotation=plain, prefix="", names=NAMES):
    write_images(folder, len(scenes), prefix)
    content = {
        "images": [
            {"id": row, "file_name": file_name.format(f"{prefix}{row}"), "width": WIDTH, "height": HEIGHT}
            for row in range(len(scenes))
        ],
        "categories": [{"id": 5 * number, "name": name} for number, name in enumerate(names)],
        "annotations": [
            {"image_id": row, "category_id": 5 * number} | annotation(*box)
            for row, objects in enumerate(scenes)
            for number, box in objects
        ],
    }
    return write(path, json.dumps(content))


def yolo_box(x, y, width, height):
    return [(x + width / 2) / WIDTH, (y + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT]


def yolo_polygon(*box):
    return [value / (WIDTH, HEIGHT)[place % 2] for place, value in enumerate(triangle(*box))]


def write_yolo(labels, folder, scenes, numbers=yolo_box, prefix=""):
    write_images(folder, len(scenes), prefix)
    for row, objects in enumerate(scenes):
        if objects:
            lines = [" ".join(map(str, [number, *numbers(*box)])) for number, box in objects]
            write(labels / f"{prefix}{row}.txt", "\r\n".join(lines) + "\n\n")


def read(data, labels=None):
    assert holds_objects(data, labels)
    return open_objects(data, labels)


def objects_of(split):
    return [
        [(NAMES.index(each.label), tuple(round(number, 6) for number in each.box)) for each in scene.annotations]
        for scene in split.scenes
    ]


def assert_reads_back(expected, data, labels=None):
    splits = read(data, labels)
    assert {name: objects_of(split) for name, split in splits.items()} == expected
    for split in splits.values():
        assert [item.name[-5] for item in split.images.items] == list(map(str, range(len(split))))
        assert not split.images.skipped
    return splits


# For each split's folder name: where its annotations and its images lie, and how the file names an image.
COCO_LAYOUTS = {
    "roboflow": ("{}/" + FILE, "{}", "{}.png"),
    "coco": ("annotations/instances_{}.json", "{}", "{}.png"),
    "cvat": ("annotations/instances_{}.json", "images/{}", "{}.png"),
    "fiftyone": ("{}/labels.json", "{}/data", "{}.png"),
    "label studio": ("{}/result.json", "{}/images", "images/{}.png"),
    "label studio's server": ("{}/result.json", "{}/images", "..\\..\\media\\upload\\4\\{}.png"),
    "beside the folders": ("{}.json", "{}", "/home/someone/{}.png"),
    "wrapped": ("export/annotations/{}.json", "export/images/{}", "{}.png"),
}
YOLO_LAYOUTS = {
    "by kind": ("labels/{}", "images/{}"),
    "by split": ("{}/labels", "{}/images"),
    "beside the images": ("{}", "{}"),
}
SPELLINGS = [
    {"train": "train2017", "validation": "val2017", "test": "test2017"},
    {"train": "Training", "validation": "Validation", "test": "Testing"},
    {"train": "obj_train_data", "validation": "obj_valid_data", "test": "obj_test_data"},
]
BOXES = st.tuples(st.integers(0, 49), st.integers(0, 39), st.integers(6, 50), st.integers(6, 40))
OBJECTS = st.tuples(st.integers(0, 2), BOXES)
SPLIT = st.lists(st.lists(OBJECTS, max_size=3, unique=True), min_size=1, max_size=3).filter(any)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.fixed_dictionaries({"train": SPLIT}, optional={"validation": SPLIT, "test": SPLIT}),
    st.sampled_from(sorted(COCO_LAYOUTS)),
    st.sampled_from(sorted(YOLO_LAYOUTS)),
    st.sampled_from(SPELLINGS),
    st.booleans(),
)
def test_scenes_written_as_coco_or_yolo_read_back_alike(scenes, coco_layout, yolo_layout, spelling, has_masks):
    with tempfile.TemporaryDirectory() as folder:
        coco, yolo = Path(folder, "coco"), Path(folder, "yolo")
        for split, own in scenes.items():
            *places, file_name = COCO_LAYOUTS[coco_layout]
            path, images = (coco / place.format(spelling[split]) for place in places)
            write_coco(path, images, own, file_name, outlined if has_masks else plain)
            labels, images = (yolo / place.format(spelling[split]) for place in YOLO_LAYOUTS[yolo_layout])
            write_yolo(labels, images, own, yolo_polygon if has_masks else yolo_box)
        write(yolo / "data.yaml", f"names: {NAMES}")
        from_coco, from_yolo = assert_reads_back(scenes, coco), assert_reads_back(scenes, yolo)
    for split in scenes:
        assert from_coco[split].has_masks == from_yolo[split].has_masks == has_masks
        for first, second in zip(from_coco[split].scenes, from_yolo[split].scenes, strict=True):
            assert [each.mask for each in first.annotations] == [each.mask for each in second.annotations]


@pytest.mark.parametrize("layout", COCO_LAYOUTS)
def test_an_export_is_read_given_its_folder_or_its_file(tmp_path, monkeypatch, layout):
    path, images, file_name = COCO_LAYOUTS[layout]
    name = "default" if layout == "cvat" else "train"
    images = tmp_path / images.format(name)
    path = write_coco(tmp_path / path.format(name), images, SCENES["train"], file_name)
    for data, labels in ((tmp_path, None), (path, None), (images, path), (tmp_path, path)):
        assert_reads_back({"train": SCENES["train"]}, data, labels)
    monkeypatch.chdir(path.parent)
    assert_reads_back({"train": SCENES["train"]}, path.name)


@pytest.mark.parametrize(
    "file_name",
    ["/data/local-files/?d=my%20photos/{}.png", "/data/upload/3/0a1b2c3d-{}.png", "s3://bucket/{}.png?v=2"],
)
def test_addresses_on_a_server_are_matched_to_the_files(tmp_path, file_name):
    write_coco(tmp_path / "result.json", tmp_path / "images", SCENES["train"], file_name, prefix="caf\u00e9 ")
    assert_reads_back({"train": SCENES["train"]}, tmp_path)


def test_images_that_are_missing_or_ambiguous_stop_and_the_cure_works(tmp_path):
    path = write_coco(tmp_path / "export" / "result.json", tmp_path / "photos" / "a", SCENES["train"], "/up/{}.png")
    write_images(tmp_path / "photos" / "b", 3)
    with pytest.raises(RegraftError, match=r"are missing from .* --labels"):
        read(path)
    with pytest.raises(RegraftError, match=r"could be any of .* --labels"):
        read(tmp_path / "photos", path)
    assert_reads_back({"train": SCENES["train"]}, tmp_path / "photos" / "a", path)


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path):
    path = write_coco(tmp_path / "all.json", tmp_path / "a", SCENES["train"], "a/{}.png")
    write_images(tmp_path / "b", 3)
    (tmp_path / "a" / "1.png").unlink()
    assert [skip.reason for skip in read(path)["train"].images.skipped] == ["the file is missing"]


def test_what_coco_annotations_leave_out_is_named(tmp_path):
    write_coco(tmp_path / "train" / FILE, tmp_path / "train", SCENES["train"])
    save(tmp_path / "train" / "extra.png"), save(tmp_path / "test" / "0.png")
    assert {Path(skip.file).name for skip in read(tmp_path)["train"].images.skipped} == {"extra.png", "test"}


def test_splits_may_share_a_folder_of_images(tmp_path):
    for split, scenes in SCENES.items():
        write_coco(tmp_path / "annotations" / f"{split}.json", tmp_path / "images", scenes, prefix=split)
    assert_reads_back(SCENES, tmp_path)


def test_folds_stop_until_one_is_named(tmp_path):
    for name in ("train_fold0", "train_fold1"):
        write_coco(tmp_path / "coco" / f"{name}.json", tmp_path / "coco" / "images", SCENES["train"])
        write_yolo(tmp_path / "yolo" / name / "labels", tmp_path / "yolo" / name / "images", SCENES["train"])
    write(tmp_path / "yolo" / "classes.txt", "\n".join(NAMES))
    for data, one in (("coco", "train_fold1.json"), ("yolo", "train_fold1")):
        with pytest.raises(RegraftError, match="Name the one to use"):
            read(tmp_path / data)
        assert_reads_back({"train": SCENES["train"]}, tmp_path / data / one)


def test_a_split_without_objects_is_not_the_one_to_score(tmp_path):
    for split, scenes in (SCENES | {"test": [[]]}).items():
        write_coco(tmp_path / "coco" / split / FILE, tmp_path / "coco" / split, scenes)
        write_yolo(tmp_path / "yolo" / split, tmp_path / "yolo" / split, scenes)
    write(tmp_path / "yolo" / "classes.txt", "\n".join(NAMES))
    for data in ("coco", "yolo"):
        splits = open_objects(tmp_path / data)
        assert objects_of(splits[furthest_split(DETECTION, splits)]) == SCENES["validation"]


@pytest.mark.parametrize(
    "content",
    [
        {"classes": ["images"], "labels": {"images": 0}},
        [{"data": {"image": "a.jpg"}, "annotations": []}],
        {"categories": {}, "items": []},
    ],
)
def test_json_of_another_kind_is_left_to_the_table_readers(tmp_path, content):
    path = write(tmp_path / "labels.json", json.dumps(content))
    assert not (holds_objects(tmp_path) or holds_objects(path) or holds_objects(tmp_path, path))


def test_class_labels_in_text_files_are_not_yolo(tmp_path):
    write_images(tmp_path / "images", 2)
    write(tmp_path / "labels" / "0.txt", "3"), write(tmp_path / "data.yaml", "names: [a, b]\ntrain: images")
    write(tmp_path / "train.txt", "images/0.png 1"), write(tmp_path / "val.txt", "images/1.png 0")
    assert not holds_objects(tmp_path)


@pytest.mark.parametrize(("text", "message"), [('{"images": [{"id"', "not valid JSON"), ('{"images": []}', "needs")])
def test_a_damaged_coco_file_gets_its_own_error(tmp_path, text, message):
    with pytest.raises(RegraftError, match=message):
        read(write(tmp_path / "labels.json", text))


@pytest.mark.parametrize(
    ("annotation", "hull"),
    [
        ({"bbox": [22, 38, 48, 12], "attributes": {"rotation": 90.0}}, (40, 20, 12, 48)),
        ({"bbox": [22, 38, 48, 12], "attributes": {"rotation": 0, "occluded": False}}, (22, 38, 48, 12)),
        ({"bbox": [40, 35, 20, 10], "attributes": {"rotation": 323.130102}}, (39, 30, 22, 20)),  # sine -0.6
        ({"bbox": [50, 10, 70, 30, 50, 50, 30, 30]}, (30, 10, 40, 40)),
        ({"bbox": [30, 30, 9, 9, 45], "segmentation": [[20, 10, 40, 10, 40, 50, 20, 50]]}, (20, 10, 20, 40)),
        ({"segmentation": [[20, 10, 40, 10, 40, 50, 20, 50]]}, (20, 10, 20, 40)),
    ],
)
def test_a_rotated_box_becomes_its_hull(tmp_path, annotation, hull):
    path = write_coco(tmp_path / FILE, tmp_path, SCENES["validation"], annotation=lambda *box: annotation)
    assert read(path)["train"].scenes[0].annotations[0].box == pytest.approx(hull, abs=1e-4)


CROWDED = [[(0, (45 + n, 35 + n, 20, 24)), (1, (n, 2 * n, 14, 10))] for n in range(4)]


@pytest.mark.parametrize(
    ("annotation", "convention"),
    [
        (lambda x, y, w, h: plain(x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT), "run from 0 to 1"),
        (lambda x, y, w, h: outlined(x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT), "run from 0 to 1"),
        (lambda x, y, w, h: plain(x, y, x + w, y + h), "two corners"),
        (lambda x, y, w, h: plain(x / 4, y / 4, (x + w) / 4, (y + h) / 4) | {"area": w * h / 16}, "two corners"),
        (lambda x, y, w, h: outlined(x, y, w, h) | plain(x, y, x + w, y + h), "two corners"),
        (lambda x, y, w, h: outlined(x, y, w, h) | plain(x + w / 2, y + h / 2, w, h), "a centre and a size"),
        (lambda x, y, w, h: plain(x, y, w, h, 30), "five numbers"),
    ],
)
def test_boxes_in_another_convention_stop_until_they_are_converted(tmp_path, annotation, convention):
    with pytest.raises(RegraftError, match=f"{re.escape(FILE)} .*{convention}"):
        read(write_coco(tmp_path / FILE, tmp_path, CROWDED, annotation=annotation))
    assert_reads_back({"train": CROWDED}, write_coco(tmp_path / FILE, tmp_path, CROWDED))


def test_large_and_overhanging_boxes_are_not_taken_for_corners(tmp_path):
    large = [[(0, (5 + n, 5, 80, 70))] for n in range(4)]
    assert_reads_back({"train": large}, write_coco(tmp_path / FILE, tmp_path, large))
    overhanging = read(write_coco(tmp_path / FILE, tmp_path, [[(0, (70, 10, 50, 30))]] * 4))
    assert objects_of(overhanging["train"]) == [[(0, (70, 10, 30, 30))]] * 4


@pytest.mark.parametrize(
    ("attributes", "others", "targets"),
    [({"occluded": False}, 1, 2), ({"occluded": False, "is_crowd": True}, 1, 1), ({}, 1, 1), ({}, 0, 1)],
)
def test_cvats_brush_masks_are_objects_and_true_crowds_are_not(tmp_path, attributes, others, targets):
    def annotation(x, y, width, height):
        painted = {"segmentation": masks.as_rle([triangle(x, y, width, height)], WIDTH, HEIGHT), "iscrowd": 1}
        return plain(x, y, width, height) | painted | {"attributes": attributes} if x else outlined(x, y, width, height)

    path = write_coco(tmp_path / FILE, tmp_path, [CROWDED[0][: 1 + others]], annotation=annotation)
    assert len(read(path)["train"].scenes[0].targets) == targets


@pytest.fixture
def yolo(tmp_path):
    """Folders whose names do not tell the splits."""
    for folder, split in (("june", "train"), ("july", "validation")):
        write_yolo(tmp_path / "labels" / folder, tmp_path / "images" / folder, SCENES[split])
    return tmp_path


@pytest.mark.parametrize(
    "places",
    [
        "train: images/june\nval: images/july\ntest:",
        "path: ../datasets/mine\ntrain: [images/june]\nval: images\\july",
        "train: ../images/june\nvalid: /content/drive/mine/images/july/",
        "train: june.txt\nval: july.txt\ndownload: raise SystemExit",
    ],
)
def test_data_yaml_gives_the_splits_and_the_names(yolo, places):
    write(yolo / "june.txt", "".join(f"./images/june/{number}.png\n" for number in range(3)))
    write(yolo / "july.txt", "data/images/july/0.png")
    path = write(yolo / "mine.yml", places + "\nnames:\n  0: cat\n  2: sea lion\n")
    for data, labels in ((yolo, None), (path, None), (yolo, path)):
        assert_reads_back(SCENES, data, labels)
    for labels in (None, yolo / "labels" / "july"):
        assert_reads_back({"train": SCENES["validation"]}, yolo / "images" / "july", labels)


def test_folders_that_data_yaml_leaves_out_are_named(yolo):
    write_images(yolo / "test", 1)
    skipped = read(write(yolo / "data.yaml", f"train: images/june\nnames: {NAMES}"))["train"].images.skipped
    assert sorted(Path(skip.file).name for skip in skipped) == ["july", "test"]


def test_darknets_lists_keep_the_splits_apart(tmp_path):
    for split, scenes in SCENES.items():
        write_yolo(tmp_path / "obj", tmp_path / "obj", scenes, prefix=split)
        write(tmp_path / f"{split}.txt", "\n".join(f"data/obj/{split}{row}.png" for row in range(len(scenes))))
    write(tmp_path / "obj.names", "\n".join(NAMES))
    assert_reads_back(SCENES, tmp_path)


def test_a_split_that_repeats_the_training_images_is_not_scored(yolo):
    assert list(read(write(yolo / "data.yaml", f"train: images/june\nval: images/june\nnames: {NAMES}"))) == ["train"]
    assert "named again for validation" in str(open_objects(yolo / "data.yaml")["train"].images.skipped)


def test_classes_go_by_number_until_they_are_named(tmp_path, caplog):
    write_yolo(tmp_path / "labels", tmp_path / "images", SCENES["train"])
    assert read(tmp_path)["train"].category_ids == {"0": 0, "2": 2}
    assert "add classes.txt" in caplog.text
    write(tmp_path / "labels" / "classes.txt", "\n".join(NAMES))
    assert_reads_back({"train": SCENES["train"]}, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: [cat, dog", "not valid YAML"),
        ("names: !!python/name:os.getcwd", "Add a line such as"),
        ("nc: 3", "Add a line such as"),
        ("nc: 4\nnames: [a, b, c]", "says nc: 4, and has 3 names"),
    ],
)
def test_an_unusable_data_yaml_is_named(yolo, text, message):
    with pytest.raises(RegraftError, match=f"data.yaml.*{message}"):
        read(write(yolo / "data.yaml", text))
    ids = read(write(yolo / "data.yaml", "names: [yes, no, 007]"))["train"].category_ids
    assert ids == {"yes": 0, "no": 1, "007": 2}


def test_untidy_yolo_labels(tmp_path):
    write_images(tmp_path, 1), write(tmp_path / "classes.txt", "\n".join(NAMES)), write(tmp_path / "gone.txt", "")
    write(tmp_path / "0.txt", "\ufeff0 .5 .5 .2 .5 0.93\n 1.0\t0.95 0.5 0.3 0.5 \n\n0 .5 .5 0 .2")
    found = read(tmp_path)["train"]
    assert objects_of(found) == [[(0, (40, 20, 20, 40)), (1, (80, 20, 20, 40))]]
    assert [skip.reason for skip in found.images.skipped] == ["no image has its name", "its box is empty"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0,5 0,5 0,2 0,5", "commas"),
        ("0,0.5,0.5,0.2,0.5", "commas"),
        ("cat .5 .5 .2 .5", "is not a class number"),
        ("0 .5 .5 .2 .5 nan", "is not a class number"),
        ("-1 .5 .5 .2 .5", "is not a class number"),
        ("0 .5 .5 .2 .5 45", "neither a coordinate nor a confidence"),
        ("0 .5 .5 .2 .5 0.1", "confidence over 0.5"),
        ("0 50 40 20 40", "in pixels"),
        ("7 .5 .5 .2 .5", "has no name"),
    ],
)
@pytest.mark.parametrize("first_line", ["", "1 .1 .1 .1 .1"])
def test_a_yolo_line_that_does_not_parse_stops_until_it_is_corrected(tmp_path, line, message, first_line):
    write_images(tmp_path / "images", 1), write(tmp_path / "classes.txt", "\n".join(NAMES))
    file = write(tmp_path / "labels" / "0.txt", f"{first_line}\n{line}")
    with pytest.raises(RegraftError, match=f"line 2 of {re.escape(str(file))}.* {message}"):
        read(tmp_path)
    write(file, "0 .5 .5 .2 .5")
    assert_reads_back({"train": [[(0, (40, 20, 20, 40))]]}, tmp_path)


def test_class_numbers_that_start_at_one_stop_until_the_names_do(tmp_path):
    scenes = [[(1, (5, 10, 30, 40)), (3, (40, 20, 12, 48))]]
    write_coco(
        tmp_path / "coco" / FILE,
        tmp_path / "coco",
        scenes,
        annotation=lambda *box: plain(*box) | {"category_id": 1 + 2 * (box[0] > 5)},
    )
    content = json.loads((tmp_path / "coco" / FILE).read_text())
    write_yolo(tmp_path / "yolo", tmp_path / "yolo", scenes)

    def number_names_from(first):
        categories = [{"id": number, "name": name} for number, name in enumerate(NAMES, first)]
        write(tmp_path / "coco" / FILE, json.dumps(content | {"categories": categories}))
        write(tmp_path / "yolo" / "data.yaml", f"names: {dict(enumerate(NAMES, first))}")

    for data in ("coco", "yolo"):
        number_names_from(0)
        with pytest.raises(RegraftError, match=r"seem to start at 1.* 0 is never used, and 3 has no name"):
            read(tmp_path / data)
        number_names_from(1)
        assert_reads_back({"train": [[(0, (5, 10, 30, 40)), (2, (40, 20, 12, 48))]]}, tmp_path / data)


def test_yolos_rotated_boxes_and_keypoints(tmp_path):
    write_images(tmp_path, 1), write(tmp_path / "data.yaml", f"names: {NAMES}")
    write(tmp_path / "0.txt", "0 .5 .25 .7 .5 .5 .75 .3 .5")
    rotated = read(tmp_path)["train"]
    assert objects_of(rotated) == [[(0, (30, 20, 40, 40))]]
    assert masks.area(rotated.scenes[0].annotations[0].mask) == pytest.approx(800, abs=25)
    write(tmp_path / "data.yaml", f"names: {NAMES}\nkpt_shape: [2, 2]")
    assert objects_of(read(tmp_path)["train"]) == [[(0, (15, 0, 70, 40))]]
    write(tmp_path / "data.yaml", f"names: {NAMES}"), write(tmp_path / "0.txt", "0 .5 .25 .7 .5 .5 .75 2 0 0 0")
    assert objects_of(read(tmp_path)["train"]) == [[(0, (15, 0, 70, 40))]]


@pytest.mark.parametrize(
    ("numbers", "convention"),
    [
        (lambda *box: box, "in pixels"),
        (lambda x, y, w, h: [x / WIDTH, y / HEIGHT, (x + w) / WIDTH, (y + h) / HEIGHT], "two corners"),
    ],
)
def test_yolo_boxes_in_another_convention_stop_until_they_are_converted(tmp_path, numbers, convention):
    scenes = [[(0, (n, 2 * n, 40, 30))] for n in range(4)]
    write(tmp_path / "classes.txt", "\n".join(NAMES)), write_yolo(tmp_path, tmp_path, scenes, numbers)
    with pytest.raises(RegraftError, match=convention):
        read(tmp_path)
    write_yolo(tmp_path, tmp_path, scenes)
    assert_reads_back({"train": scenes}, tmp_path)


def test_yolo_is_described_fitted_and_scored(yolo):
    write(yolo / "data.yaml", f"train: images/june\nval: images/july\nnames: {NAMES}")
    assert describe_scenes(read(yolo)) == (
        "Read YOLO boxes of 2 classes: train has 3 images with 3 objects, validation has 1 image with 1 object."
    )
    # The other images are flat, and so are copies of each other, which are not scored.
    save(yolo / "images" / "july" / "0.png", np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8))
    small = {"encoder": "resnet10-narrow", "scratch": True, "pyramid_width": 16, "regions": 16, "proposals": 30}
    model = regraft.fit(yolo, epochs=1, **small)
    assert model.classes == ("cat", "sea lion")
    assert regraft.evaluate(model, yolo / "data.yaml") == model.validation


def test_predicting_takes_every_image_of_a_folder_that_is_partly_or_badly_annotated(tmp_path):
    write_sheets(tmp_path / "voc", tmp_path / "voc", SCENES["train"], ".xml"), (tmp_path / "voc" / "0.xml").unlink()
    write_images(tmp_path / "yolo", 3), write(tmp_path / "yolo" / "0.txt", "0,0.5,0.5,0.2,0.2")
    assert open_objects_with_ids(tmp_path / "voc") is open_objects_with_ids(tmp_path / "yolo") is None
    path = write_coco(tmp_path / "coco" / FILE, tmp_path / "coco", SCENES["train"])
    assert [scene.id for scene in open_objects_with_ids(path.parent).scenes] == [0, 1, 2]


def voc_text(name, objects, names=NAMES):
    """VOC's corners are the first and the last pixel, counted from 1."""
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    part = f"<part><name>ear</name><bndbox>{corners.format(1, 1, 4, 4)}</bndbox></part>"
    boxes = "".join(
        f"<object>{part}<name>{names[number]}</name>"
        f"<bndbox>{corners.format(x + 1, y + 1, x + w, y + h)}</bndbox></object>"
        for number, (x, y, w, h) in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotation><filename>{name}</filename>{size}{boxes}</annotation>'


def labelme_text(name, objects, names=NAMES, shapes=()):
    drawn = [
        {"label": names[number], "points": [[x + w, y], [x, y + h]], "shape_type": "rectangle", "group_id": None}
        for number, (x, y, w, h) in objects
    ]
    return json.dumps({"imagePath": name, "imageWidth": WIDTH, "imageHeight": HEIGHT, "shapes": [*drawn, *shapes]})


def yolo_text(name, objects, names=NAMES):
    return "".join(" ".join(map(str, [number, *yolo_box(*box)])) + "\n" for number, box in objects)


SHEETS = {".xml": voc_text, ".json": labelme_text, ".txt": yolo_text}


def write_sheets(labels, folder, scenes, suffix, prefix="", label_name="{}", names=NAMES):
    write_images(folder, len(scenes), prefix)
    for row, objects in enumerate(scenes):
        write(labels / (label_name.format(f"{prefix}{row}") + suffix), SHEETS[suffix]("stale.jpg", objects, names))


TABLE_COLUMNS = {
    "filename,width,height,class,xmin,ymin,xmax,ymax": lambda c, x, y, w, h: [WIDTH, HEIGHT, c, x, y, x + w, y + h],
    "image,x1,y1,x2,y2,width,height,name": lambda c, x, y, w, h: [x, y, x + w, y + h, w, h, c],
    "File,Label,X,Y,Width,Height": lambda c, x, y, w, h: [c, x, y, w, h],
    "path,label,x_center,y_center,w,h": lambda c, x, y, w, h: [c, x + w / 2, y + h / 2, w, h],
    "image_name,label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_width,image_height": (
        lambda c, *box: [c, *box, WIDTH, HEIGHT]
    ),
    "image_id,width,height,bbox,category": lambda c, *box: [WIDTH, HEIGHT, f'"{list(box)}"', c],
}


def write_table(path, folder, scenes, header=None, prefix="", names=NAMES):
    header = header or next(iter(TABLE_COLUMNS))
    write_images(folder, len(scenes), prefix)
    lines = [
        ",".join(map(str, [f"{prefix}{row}.png", *cells]))
        for row, objects in reversed(list(enumerate(scenes)))
        for cells in [TABLE_COLUMNS[header](names[number], *box) for number, box in objects] or [[]]
    ]
    return write(path, "\n".join([header, *lines]))


@pytest.mark.parametrize("suffix", SHEETS)
@pytest.mark.parametrize(
    ("labels", "images"),
    [
        *YOLO_LAYOUTS.values(),
        ("Annotations", "JPEGImages/{}"),
        ("annotations/xmls/{}", "{}"),
        ("set/{}/ann", "set/{}/img"),
        ("{}_labels", "{}_images"),
    ],
)
def test_a_file_for_each_image_is_read_in_every_layout(tmp_path, suffix, labels, images):
    for split, scenes in SCENES.items():
        write_sheets(tmp_path / labels.format(split), tmp_path / images.format(split), scenes, suffix, split)
    write(tmp_path / "classes.txt", "\n".join(NAMES))
    assert_reads_back(SCENES, tmp_path)


def test_loose_images_beside_a_held_out_split_are_the_training_split(tmp_path):
    write_sheets(tmp_path, tmp_path, SCENES["train"], ".xml")
    write_sheets(tmp_path / "val", tmp_path / "val", SCENES["validation"], ".xml")
    assert_reads_back(SCENES, tmp_path)


def test_vocs_lists_give_the_splits(tmp_path):
    root = tmp_path / "VOCdevkit" / "VOC2007"
    for split, scenes in SCENES.items():
        write_sheets(root / "Annotations", root / "JPEGImages", scenes, ".xml", split)
    lists = {"train": "train0 train1 train2", "val": "validation0", "cat_train": "train0", "test": ""}
    for name, stems in (lists | {"trainval": f"{lists['train']} {lists['val']}"}).items():
        write(root / "ImageSets" / "Main" / f"{name}.txt", stems.replace(" ", "\r\n"))
    assert_reads_back(SCENES, tmp_path)
    (root / "ImageSets" / "Main" / "train.txt").unlink()
    assert_reads_back(SCENES, root)


@pytest.mark.parametrize("suffix", SHEETS)
@pytest.mark.parametrize("label_name", ["0a1b2c3d-{}", "0a1b2c3d__{}", "{}.png"])
def test_label_files_are_matched_whatever_a_tool_added_to_their_names(tmp_path, suffix, label_name):
    write_sheets(tmp_path / "labels", tmp_path / "images", SCENES["train"], suffix, "my cat ", label_name)
    for file in (tmp_path / "labels").iterdir():
        file.rename(file.with_name(file.name.replace(" ", "_")))
    write(tmp_path / "classes.txt", "\n".join(NAMES))
    for data, labels in ((tmp_path, None), (tmp_path / "images", tmp_path / "labels")):
        assert_reads_back({"train": SCENES["train"]}, data, labels)


@pytest.mark.parametrize("suffix", SHEETS)
def test_label_files_that_match_no_image_or_two_stop_and_the_cures_work(tmp_path, suffix):
    write(tmp_path / "classes.txt", "\n".join(NAMES))
    write_sheets(tmp_path / "labels", tmp_path / "images" / "may", SCENES["train"], suffix, label_name="frame{}")
    with pytest.raises(RegraftError, match=r"No image has the name of 3 label files.* Name each as its image"):
        read(tmp_path)
    for file in (tmp_path / "labels").iterdir():
        file.rename(file.with_name(file.name.removeprefix("frame")))
    assert_reads_back({"train": SCENES["train"]}, tmp_path)
    write_images(tmp_path / "images" / "june", 1)
    with pytest.raises(RegraftError, match=r"could be the label file of .* Put the label files in folders"):
        read(tmp_path)
    (tmp_path / "labels").rename(tmp_path / "may"), (tmp_path / "labels").mkdir()
    (tmp_path / "may").rename(tmp_path / "labels" / "may")
    assert objects_of(read(tmp_path)["train"])[-3:] == SCENES["train"]


def test_formats_may_be_mixed_and_an_image_without_a_file_is_background_only_in_yolo(tmp_path):
    write_sheets(tmp_path, tmp_path, SCENES["train"], ".xml")
    (tmp_path / "2.xml").unlink()
    found = read(tmp_path)["train"]
    assert (len(found), [Path(skip.file).name for skip in found.images.skipped]) == (2, ["2.png"])
    (tmp_path / "1.xml").unlink(), write(tmp_path / "1.txt", yolo_text("", SCENES["train"][1]))
    write(tmp_path / "classes.txt", "\n".join(NAMES))
    assert_reads_back({"train": SCENES["train"]}, tmp_path)


def test_folders_that_each_hold_annotations_stop_and_every_cure_works(tmp_path):
    for month in ("june", "may"):
        write_sheets(tmp_path / month, tmp_path / month, SCENES["validation"], ".json")
    with pytest.raises(RegraftError, match=r"Each of june, may .* --labels"):
        read(tmp_path)
    assert len(read(tmp_path / "may")["train"]) == 1
    assert len(read(tmp_path, tmp_path)["train"]) == 2
    for file in tmp_path.glob("*/*.json"):
        file.write_text('{"camera": "mine"}')
    assert not holds_objects(tmp_path)


def test_labelmes_shapes(tmp_path):
    painted = io.BytesIO()
    Image.new("L", (6, 4), 1).save(painted, "PNG")
    shapes = [
        {"shape_type": "circle", "points": [[20, 20], [26, 28]]},
        {"shape_type": "polygon", "points": [[50, 10], [60, 10], [60, 20], [50, 20]], "group_id": 1},
        {"points": [[70, 10], [80, 10], [80, 30], [70, 30]], "group_id": 1},
        {"shape_type": "mask", "points": [[5, 60], [10, 63]], "mask": base64.b64encode(painted.getvalue()).decode()},
        {"shape_type": "point", "points": [[3, 3]]},
    ]
    write_images(tmp_path, 1)
    write(tmp_path / "0.json", labelme_text("0.png", [], shapes=[{"label": "cat"} | shape for shape in shapes]))
    found = read(tmp_path)["train"]
    assert objects_of(found) == [[(0, (10, 10, 20, 20)), (0, (50, 10, 30, 20)), (0, (5, 60, 6, 4))]]
    assert [masks.area(each.mask) for each in found.scenes[0].annotations] == [pytest.approx(314, abs=10), 300, 24]
    assert [skip.reason for skip in found.images.skipped] == ["a point has no area"]


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        (".xml", "<xmin>6<", "<xmin>6,5<", "<xmin> of object 1 .*'6,5'.* point"),
        (".xml", "<ymax>50</ymax>", "", "<ymax> of object 1"),
        (".xml", "</annotation>", "", "not valid XML"),
        (".xml", ">cat<", "><", "has no class"),
        (".json", "rectangle", "cuboid", "'cuboid' of shape 1"),
        (".json", '"label"', '"name"', "shape 1 .* `label`"),
        (".json", "}]}", "", "not valid JSON"),
    ],
)
def test_a_file_that_does_not_parse_is_named(tmp_path, suffix, old, new, message):
    write_sheets(tmp_path, tmp_path, SCENES["train"], suffix)
    write(file := tmp_path / f"1{suffix}", file.read_text().replace(old, new))
    with pytest.raises(RegraftError, match=message) as stop:
        read(tmp_path)
    assert str(file) in str(stop.value)


@pytest.mark.parametrize("header", TABLE_COLUMNS)
def test_a_table_of_boxes_is_read_given_its_folder_or_its_file(tmp_path, header):
    paths = [write_table(tmp_path / f"{name}_labels.csv", tmp_path / name, own, header) for name, own in SCENES.items()]
    assert_reads_back(SCENES, tmp_path)
    for data, labels in ((paths[0], None), (tmp_path / "train", paths[0]), (tmp_path / "train", pd.read_csv(paths[0]))):
        assert_reads_back({"train": SCENES["train"]}, data, labels)


def test_one_file_holds_several_splits_by_a_column_or_by_folders(tmp_path):
    write_images(tmp_path / "train", 1), write_images(tmp_path / "test", 1)
    expected = {"train": [[(0, (1, 2, 30.5, 40))]], "test": [[(1, (5, 6, 7, 8))]]}
    write(tmp_path / "boxes.csv", "file;class;x;y;w;h\ntrain/0.png;cat;1;2;30,5;40\ntest/0.png;dog;5;6;7;8")
    assert_reads_back(expected, tmp_path)
    write(
        tmp_path / "boxes.csv",
        "file,class,x,y,w,h,split\ntest/0.png,cat,1,2,30.5,40,train\ntrain/0.png,dog,5,6,7,8,test",
    )
    assert_reads_back(expected, tmp_path)


def test_further_columns_of_a_table_are_read_named_or_refused(tmp_path):
    write_images(tmp_path, 1)
    rows = ["file,class,x,y,w,h,iscrowd,truncated,angle", "0.png,cat,1,2,30,40,0,1,0", "0.png,dog,5,6,7,8,1,0,"]
    splits = read(write(tmp_path / "boxes.csv", "\n".join(rows)))
    assert [each.is_crowd for each in splits["train"].scenes[0].annotations] == [False, True]
    assert "Not used: column 'truncated', column 'angle'" in describe_scenes(splits)
    with pytest.raises(RegraftError, match=r"'angle' .* turns the boxes"):
        read(write(tmp_path / "boxes.csv", "\n".join(rows) + "45"))


def test_corners_that_are_sizes_stop_until_the_columns_say_so(tmp_path):
    path = write_table(tmp_path / "boxes.csv", tmp_path, CROWDED, "File,Label,X,Y,Width,Height")
    rows = path.read_text().partition("\n")[2]
    with pytest.raises(RegraftError, match="are written as a corner and a size"):
        read(write(path, f"file,label,xmin,ymin,xmax,ymax\n{rows}"))
    assert_reads_back({"train": CROWDED}, write(path, f"file,label,xmin,ymin,w,h\n{rows}"))


@pytest.mark.parametrize("kind", ["coco", "table", *SHEETS])
def test_repeats_and_spellings_are_checked_whatever_the_format(tmp_path, caplog, kind):
    names, box = ["sea lion", "Sea\u00a0Lion "], (40, 20, 12, 48)
    scenes = {"train": [[(0, box), (1, box), (0, (5, 10, 30, 40))]], "test": [[(1, box)]]}
    write(tmp_path / "classes.txt", "\n".join(names))
    for split, own in scenes.items():
        folder = tmp_path / split
        if kind == "coco":
            write_coco(folder / FILE, folder, own, names=names)
        elif kind == "table":
            write_table(folder / "_annotations.csv", folder, own, names=names)
        else:
            write_sheets(folder, folder, own, kind, names=names)
    splits = read(tmp_path)
    assert [objects_of(own) for own in splits.values()] == [[[(2, box), (2, (5, 10, 30, 40))]], [[(2, box)]]]
    assert [skip.reason[:32] for skip in splits["train"].images.skipped] == ["it repeats the class and the box"]
    assert "sea lion" in splits["test"].category_ids
    assert "'Sea" in caplog.text
    assert splits["test"].spelt_as(["SEA LION"]).scenes[0].annotations[0].label == "SEA LION"


def test_boxes_that_read_as_sizes_and_as_corners_stop_until_they_are_clipped(tmp_path):
    def read_with_area(box):
        file = write_coco(tmp_path / FILE, tmp_path, [[(0, box)]] * 4)
        content = json.loads(file.read_text())
        for annotation in content["annotations"]:
            annotation["area"] = box[2] * box[3]
        return read(write(file, json.dumps(content)))

    with pytest.raises(RegraftError, match=r"would all fit as two corners.*clip them"):
        read_with_area((40, 10, 90, 30))
    assert objects_of(read_with_area((40, 10, 60, 30))["train"]) == [[(0, (40, 10, 60, 30))]] * 4
