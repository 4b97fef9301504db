import io
import json
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from helpers import FILE, HEIGHT, WIDTH, assert_same_weights, opened, weights_of, write_scenes
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from strategies import JSON
from torchvision.models.detection.roi_heads import project_masks_on_boxes

import regraft
from regraft import RegraftError
from regraft.data.images.depth import DepthScale
from regraft.data.objects import masks
from regraft.data.objects.sources import open_objects
from regraft.tasks.detection.rcnn.batches import SceneBatches
from regraft.tasks.detection.rcnn.design import design_for
from regraft.tasks.detection.settings import DetectSettings
from regraft.tasks.detection.task import Detection
from regraft.train.objective import Objective

SMALL = {"encoder": "resnet10-narrow", "scratch": True, "pyramid_width": 16, "regions": 16, "proposals": 30}


def changed(folder, change):
    content = json.loads((folder / FILE).read_text())
    change(content)
    (folder / FILE).write_text(json.dumps(content))
    return read(folder)


def read(folder):
    return open_objects(folder)["train"]


@pytest.fixture
def scenes(tmp_path):
    return write_scenes(tmp_path / "scenes", 4)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("detector")
    write_scenes(root / "data" / "train", 16), write_scenes(root / "data" / "test", 10, seed=1, ids=(5, 2))
    return root, regraft.fit(root / "data", out=root / "model", epochs=25, lr=3e-3, precision="float32", **SMALL)


def test_a_detector_learns_and_our_figures_are_the_scorers_own(fitted, tmp_path):
    root, model = fitted
    assert (model.classes, model.head) == (("<triangle>", "square"), "mask-rcnn")
    assert min(model.test.box_ap50, model.test.mask_ap50) > 0.7
    assert regraft.evaluate(root / "model", root / "data") == model.test == regraft.load(root / "model").test
    regraft.predict(root / "model", root / "data" / "test", out=tmp_path / "results.json", draw=tmp_path / "drawn")
    for kind, name in (("bbox", "box"), ("segm", "mask")):
        with redirect_stdout(io.StringIO()):
            truth = COCO(root / "data" / "test" / FILE)
            scorer = COCOeval(truth, truth.loadRes(str(tmp_path / "results.json")), kind)
            scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        assert [getattr(model.test, f"{name}_ap{n}") for n in ("", 50, 75)] == pytest.approx(scorer.stats[:3])
    assert len(list((tmp_path / "drawn").glob("*.jpg"))) == 10
    page = (root / "model" / "report.html").read_text()
    assert "&lt;triangle&gt;" in page
    assert "<triangle>" not in page


def test_results_are_in_the_pixels_of_the_original(fitted, tmp_path):
    root, model = fitted
    small = Image.open(root / "data" / "test" / "0.png")
    first, second = (model.predict([image])[0] for image in (small, small.resize((3 * WIDTH, 3 * HEIGHT))))
    assert np.array(second["bbox"]) / 3 == pytest.approx(first["bbox"], abs=2)
    assert second["segmentation"]["size"] == [3 * HEIGHT, 3 * WIDTH]


def test_what_does_not_suit_a_detector_is_refused(fitted, photos, model_folder, scenes):
    model = fitted[1]
    for call, message in [
        (lambda: regraft.evaluate(model, photos), "Give it COCO annotations"),
        (lambda: regraft.evaluate(model_folder, scenes), "A classifier cannot be scored"),
        (lambda: regraft.predict(model, scenes, out="rows.jsonl"), "ends in .json or .csv"),
        (lambda: regraft.export(model, scenes / "model.onnx"), "An R-CNN cannot be exported"),
        (lambda: regraft.fit(scenes, head="light", regions=8), "The light head has no regions"),
        (lambda: regraft.predict(model, scenes, draw=scenes, overwrite=True), "not an empty folder"),
        (lambda: regraft.fit(scenes, encoder="test_vit", scratch=True), "convolutional encoder"),
        (lambda: regraft.fit(scenes, head="joined"), "mask-rcnn, faster-rcnn"),
        (lambda: regraft.fit(scenes, class_weight="balanced"), "A detector takes no class_weight"),
    ]:
        with pytest.raises(RegraftError, match=message):
            call()


def test_boxes_only_on_a_pretrained_encoder_whose_frozen_parts_stay(fitted, scenes, tmp_path):
    changed(scenes, lambda content: [each.pop("segmentation") for each in content["annotations"]])
    settings = SMALL | {"encoder": fitted[0] / "model", "scratch": False, "precision": "bfloat16"}
    model = regraft.fit(scenes, test=fitted[0] / "data" / "test", out=tmp_path / "boxes", epochs=1, **settings)
    assert (model.head, model.test.mask_ap) == ("faster-rcnn", None)
    before, after = weights_of(fitted[0] / "model"), weights_of(tmp_path / "boxes")
    for key in filter(lambda key: key.startswith("encoder."), after):
        is_trained = after[key].ndim == 4 and key.split(".")[2] in ("layer2", "layer3", "layer4")
        assert torch.equal(before[key], after[key]) != is_trained, key


@pytest.mark.parametrize("encoder", ["test_efficientnet", "test_convnext"])
def test_other_convolutional_families(scenes, encoder, tmp_path):
    new = write_scenes(tmp_path / "new", 4, seed=5)
    assert regraft.fit(scenes, test=new, epochs=1, **SMALL | {"encoder": encoder}).test.images == 4


def test_a_stopped_run_resumes_to_the_same_weights(scenes, tmp_path, monkeypatch):
    settings = SMALL | {"epochs": 2, "checkpoint_seconds": 0, "resume": True}
    regraft.fit(scenes, out=tmp_path / "whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Objective, "after_step", lambda self, done: 1 / (done < 0.7))
        regraft.fit(scenes, out=tmp_path / "stopped", **settings)
    regraft.fit(scenes, out=tmp_path / "stopped", **settings)
    assert_same_weights(tmp_path / "whole", tmp_path / "stopped")


@pytest.mark.parametrize("epoch", range(4))
def test_boxes_and_masks_follow_the_pixels_through_flips_and_resizing(scenes, epoch):
    train, settings = read(scenes), DetectSettings(size=150)
    design = design_for(train, opened("resnet10-narrow", scratch=True, size=64), settings, "cpu")
    batches = SceneBatches(train, ["square", "<triangle>"], design, DepthScale(), settings, torch.device("cpu"))
    pixels, _, boxes, classes, drawn = batches.prepare(np.arange(4), epoch)()
    for row, place in np.ndindex(4, 2):
        lit, mask = pixels[row, ..., classes[row, place] - 1] > 150, drawn[row, place] > 0
        assert (lit & mask).sum() / (lit | mask).sum() > 0.9
        ys, xs = lit.numpy().nonzero()
        assert (boxes[row, place] / 4096).tolist() == pytest.approx(
            [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=3
        )


def test_annotations_score_one_and_no_detections_zero(scenes):
    def crowded(content):
        dots = [{"id": 0, "image_id": 0, "category_id": 0, "bbox": [n % 20 * 4, n // 20 * 4, 3, 3]} for n in range(150)]
        content["annotations"] += dots

    for truth in (read(scenes), changed(scenes, crowded)):
        task, found = Detection.of(truth, DetectSettings()), [scene.annotations for scene in truth.scenes]
        perfect = task.metrics(truth, dict.fromkeys(task.output_names, found), np.arange(4))
        assert (perfect.box_ap, perfect.mask_ap) == pytest.approx((1, 1 if truth.has_masks else None))
        assert task.metrics(truth, dict.fromkeys(task.output_names, [[]] * 4), np.arange(4)).box_ap == 0
    assert design_for(truth, opened("resnet10-narrow", scratch=True), DetectSettings(), "cpu").detections == 152


def test_untidy_objects(scenes):
    square = np.zeros((HEIGHT, WIDTH), np.uint8)
    square[:2, 1:3] = 1
    runs = {"size": [HEIGHT, WIDTH], "counts": [64, 2, 62, 2, WIDTH * HEIGHT - 130]}
    objects = [
        {"bbox": [-5, 60, 20, 20], "segmentation": [[0, 60, 9, 60, 9, 64], [1, 1, 2, 2]]},
        {"segmentation": runs, "iscrowd": 1},
        {"segmentation": masks.encoded(square), "category_id": "7"},
        {"bbox": [3, 3, 0, 5]},
        {"segmentation": [[1, 1, 5, 5]]},
        {"image_id": 5},
        {"category_id": 55},
        {"bbox": None},
    ]

    def untidy(content):
        del content["info"], content["images"][1]["width"]
        content["annotations"] = [{"image_id": 0, "category_id": 0, "bbox": [1, 0, 2, 2]} | each for each in objects]

    found = changed(scenes, untidy)
    clipped, crowd, text = found.scenes[0].annotations
    assert (clipped.box, found.scenes[0].targets, len(found), len(found.images.skipped)) == (
        (0, 60, 15, 4),
        [clipped, text],
        4,
        5,
    )
    assert np.array_equal(masks.decoded(crowd.mask), square)
    assert (crowd.mask, found.category_ids) == (text.mask, {"square": 0, "<triangle>": 7})
    assert regraft.fit(scenes, epochs=1, **SMALL).classes == ("<triangle>", "square")  # three images are background


def test_the_stated_size_picks_the_orientation(scenes):
    exif = Image.Exif()
    exif[274] = 6
    for name in ("0.png", "1.png"):
        Image.open(scenes / name).save(scenes / name, exif=exif)

    def restate(content):
        content["images"][1] |= {"width": HEIGHT, "height": WIDTH}
        content["images"][2] |= {"width": HEIGHT, "height": WIDTH}

    found = changed(scenes, restate)
    assert [scene.size for scene in found.scenes] == [(WIDTH, HEIGHT), (HEIGHT, WIDTH), (WIDTH, HEIGHT)]
    assert "it has 96×64 pixels, and the annotations state 64×96" in found.images.skipped[0].reason


def test_cocos_own_layout_and_a_lone_file(tmp_path):
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations" / "captions_train2017.json").touch()
    for name in ("train2017", "val2017"):
        (write_scenes(tmp_path / name, 2) / FILE).rename(tmp_path / "annotations" / f"instances_{name}.json")
    assert {name: len(split) for name, split in open_objects(tmp_path).items()} == {"train": 2, "validation": 2}
    file = tmp_path / "annotations" / "instances_train2017.json"
    assert read(file).scenes == open_objects(tmp_path / "train2017", file)["train"].scenes == read(tmp_path).scenes


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 40), st.floats(0, 1))
def test_masks_decode_as_pycocotools_encodes_them(height, width, share):
    mask = np.random.default_rng(height).random((height, width)) < share**4
    assert np.array_equal(masks.decoded(rle := masks.encoded(mask)), mask)
    assert masks.checked_outline(rle, width, height) == rle
    assert coco_mask.area(rle) == mask.sum()


@pytest.mark.parametrize("zoom", [1, 2, 3])
@pytest.mark.parametrize(("left", "top"), [(0, 0), (7, 3), (15, 10)])
def test_a_small_mask_that_was_learnt_perfectly_comes_back_in_place(left, top, zoom):
    mask = np.zeros((16, 20), np.uint8)
    mask[top : top + 6, left : left + 5] = np.tri(6, 5)
    boxes = torch.tensor([[left, top, left + 5.0, top + 6]])
    target = project_masks_on_boxes(torch.from_numpy(mask)[None], boxes, torch.tensor([0]), 28)
    corners, size = boxes.numpy().reshape(2, 2), (20 * zoom, 16 * zoom)
    back = masks.decoded(masks.pasted(target[0].numpy(), corners, np.full(2, zoom), size, offset=0.5))
    truth = mask.repeat(zoom, 0).repeat(zoom, 1)
    assert (back & truth).sum() / (back | truth).sum() > (0.99 if zoom == 1 else 0.9)


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.sampled_from(["images", "annotations", "categories"]), st.integers(0, 9), JSON)
def test_any_damage_is_skipped_or_named(scenes, part, place, value):
    content = json.loads((scenes / FILE).read_text())
    keys = list(entry := content[part][0])
    if place < len(keys):
        entry[keys[place]] = value
    else:
        content[part] = value
    (scenes / "damaged.json").write_text(json.dumps(content))
    try:
        found = read(scenes / "damaged.json")
    except RegraftError as error:
        assert "damaged.json" in str(error)
    else:
        assert all(0 < thing.box[2] <= WIDTH for scene in found.scenes for thing in scene.annotations)


def test_the_papers_schedule_takes_real_steps(scenes, tmp_path):
    regraft.fit(
        scenes, out=tmp_path / "run", recipe="mask-rcnn-1x", epochs=1, size=64, regions=8, proposals=20, scratch=True
    )
    design = json.loads((tmp_path / "run" / "config.json").read_text())["design"]
    assert (design["anchor_sizes"], design["pyramid_width"]) == ([[32], [64], [128], [256], [512]], 256)
    assert np.isfinite(json.loads((tmp_path / "run" / "metrics.jsonl").read_text())["loss"])
