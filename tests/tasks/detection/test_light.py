"""The default detector. Its encoder is tiny and random here, so the heads learn mostly from the pixels."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from helpers import FILE, HEIGHT, TINY, WIDTH, assert_same_weights, save, write_scenes
from PIL import Image
from sharing import made_once
from torchvision.ops import batched_nms, roi_align

import regraft
from regraft.data.objects.annotations import Annotation, Scene
from regraft.data.objects.sources import open_objects
from regraft.features.tile_views import Placement
from regraft.tasks.detection.entry import DETECTION
from regraft.tasks.detection.light import boxes
from regraft.tasks.detection.light.finding import merged
from regraft.tasks.detection.light.loss import CROWD
from regraft.tasks.detection.light.views import objects_in, size_for
from regraft.train.objective import Objective

LIGHT = TINY | {"head": "light", "size": 96, "cached_views": 12, "most_objects": 30, "augment": "scale"}
QUICK = LIGHT | {"size": 64, "epochs": 1, "batch_size": 20, "cached_views": 5, "most_objects": 4, "clip_gradients": 0}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    def make(root):
        write_scenes(root / "data" / "train", 4), write_scenes(root / "data" / "test", 10, seed=1)
        regraft.fit(root / "data", out=root / "model", epochs=5, lr=8e-3, precision="float32", **LIGHT)

    return made_once(tmp_path_factory, "light-detector", make)


def test_it_learns_boxes_outlines_and_counts(root):
    scores = regraft.load(root / "model").test
    assert min(scores.box_ap50, scores.mask_ap50) > 0.8
    assert scores.count_error < 0.5


def test_the_counts_are_those_of_the_boxes(root, tmp_path):
    images = shutil.copytree(root / "data" / "test", tmp_path / "images", ignore=shutil.ignore_patterns(FILE))
    save(images / "empty.png", np.random.default_rng(0).integers(0, 60, (HEIGHT, WIDTH, 3), np.uint8))
    (images / "damaged.png").write_text("no image")
    found = regraft.predict(root / "model", images)
    regraft.predict(root / "model", images, out=tmp_path / "counts.csv")
    with (tmp_path / "counts.csv").open() as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert list(damaged := rows.pop(str(images / "damaged.png"))) == [
        "file",
        "count_<triangle>",
        "count_square",
        "error",
    ]
    assert (damaged["count_square"], bool(damaged["error"])) == ("", True)
    assert (len(rows), rows[str(images / "empty.png")]["count_square"]) == (11, "0")
    for name, row in rows.items():
        assert int(row["count_square"]) == sum(each["file"] == name and each["label"] == "square" for each in found)


def test_an_object_on_a_seam_is_counted_once(root):
    model, random = regraft.load(root / "model"), np.random.default_rng(0)
    for start in range(4, 64, 20):  # a strip is read in several tiles, and each seam comes to lie in a square
        strip = random.integers(0, 60, (HEIGHT, 400, 3), np.uint8)
        for left in (lefts := range(start, start + 330, 64)[:5]):
            strip[16:42, left : left + 20, 0] = 255
        assert sorted(row["bbox"][0] for row in model.predict([strip])) == pytest.approx(lefts, abs=6)


def test_a_wider_scene_is_read_at_the_scale_of_training_and_a_finer_image_is_not(root):
    model, images = regraft.load(root / "model"), [Image.open(root / "data" / "test" / f"{n}.png") for n in range(9)]
    mosaic = np.vstack([np.hstack(images[start : start + 3]) for start in (0, 3, 6)])
    assert len(model.predict([mosaic])) == pytest.approx(18, abs=2)
    assert len(model.predict([images[0].resize((3 * WIDTH, 3 * HEIGHT))])) == 2


def test_what_is_exported_gives_the_boxes_of_predict_in_the_images_own_pixels(root):
    """The contract of the tasks compares the ONNX file with this network."""
    model, image = regraft.load(root / "model"), Image.open(root / "data" / "test" / "0.png").resize((300, 200))
    with torch.no_grad():
        frame = torch.from_numpy(np.array(image.resize(model.frame))).permute(2, 0, 1)[None] / 255
        outputs = model.at_image_size(model.network.cpu()(frame), image.height, image.width)
    rows = model.predict([image])
    assert (outputs["counts"].tolist(), outputs["labels"][0, 2:].unique().tolist()) == ([[1, 1]], [-1])
    for row in rows:
        (corners,) = outputs["boxes"][outputs["labels"] == model.classes.index(row["label"])]
        assert corners.tolist() == pytest.approx(np.reshape(row["bbox"], (2, 2)).cumsum(axis=0).ravel(), abs=1)
    assert (len(rows), outputs["boxes"][0, 2:].any()) == (2, False)


def test_a_run_resumes_and_a_head_learns_nothing_from_its_own_fold(tmp_path, monkeypatch):
    scenes, settings = write_scenes(tmp_path / "scenes", 5), QUICK | {"checkpoint_seconds": 0, "resume": True}
    whole = regraft.fit(scenes, out=tmp_path / "whole", **settings)
    assert whole.validation.images == 5
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Objective, "after_step", lambda self, done: 1 / (done == 0))
        regraft.fit(scenes, out=tmp_path / "stopped", **settings)
    regraft.fit(scenes, out=tmp_path / "stopped", **settings)
    assert_same_weights(tmp_path / "whole", tmp_path / "stopped")

    content = json.loads((scenes / FILE).read_text())
    content["annotations"][0]["category_id"], content["annotations"][1]["category_id"] = 7, 0
    (scenes / FILE).write_text(json.dumps(content))
    pairs = zip(whole.network.heads, regraft.fit(scenes, **QUICK).network.heads, strict=True)
    assert sum(torch.equal(before.linear, after.linear) for before, after in pairs) == 1


def test_outlines_are_learnt_beside_images_without_objects(tmp_path):
    content = json.loads((write_scenes(tmp_path, 4) / FILE).read_text())
    (tmp_path / FILE).write_text(json.dumps(content | {"annotations": content["annotations"][:1]}))
    assert regraft.fit(tmp_path, **QUICK).network.heads[0].projection.isfinite().all()


@pytest.mark.parametrize(
    ("pinned", "head", "encoder"),
    [
        ({}, "light", "facebook/dinov2-small"),
        ({"encoder": "resnet50", "epochs": 3}, "light", "resnet50"),
        ({"cut": "block9"}, "light", "facebook/dinov2-small"),
        ({"head": "faster-rcnn"}, "faster-rcnn", "resnet18.a1_in1k"),
        *((pinned, None, "resnet18.a1_in1k") for pinned in ({"head": "rcnn"}, {"anchor_size": 16}, {"cut": "layer2"})),
    ],
)
def test_the_settings_choose_the_head(pinned, head, encoder):
    settings = DETECTION.settings(pinned)
    assert (settings.head, settings.encoder) == (head, encoder)


def test_small_objects_raise_the_size(tmp_path):
    train = open_objects(write_scenes(tmp_path, 1))["train"]
    for side, size in ((400, 448), (96, 500), (32, 1000), (4, 1344)):
        train.scenes[0] = Scene(0, (2000, 2000), [Annotation("dot", (0, 0, side, side))])
        assert size_for(train, has_time=False) == size


def test_a_view_holds_its_objects_where_its_pixels_show_them(tmp_path):
    scene = open_objects(write_scenes(tmp_path, 1))["train"].scenes[0]
    placement = Placement(row=0, size=(120, 100), corner=(0, 0), side=128, turn=1)
    pixels = placement.pixels(Image.open(tmp_path / "0.png"))
    found = objects_in(placement, scene, ["square", "<triangle>"], has_masks=True)
    assert found.classes.tolist() == [0, 1, CROWD, CROWD]
    assert found.boxes[2:].clip(0, 128).tolist() == [[0, 0, 8, 128], [0, 100, 128, 128]]
    for channel in (0, 1):
        lit = Image.fromarray(pixels[..., channel]).resize((32, 32), box=tuple(found.boxes[channel]))
        assert ((np.asarray(lit) > 150) == (found.masks[channel] > 127)).mean() > 0.9


def test_close_looks_are_cut_out_as_roi_align_does():
    maps = torch.rand(1, 3, 20, 30, generator=torch.Generator().manual_seed(0))
    corners = torch.tensor([[[2.3, 4.1, 9.7, 11.0], [20.0, 1.5, 27.5, 6.0]]])
    expected = roi_align(maps, list(corners), 8, sampling_ratio=1, aligned=True).permute(0, 2, 3, 1)

    def pooled(maps, corners, cells):
        return boxes.pooled(maps, *boxes.sampling_weights(corners, cells, 30, 20))

    for cut in (pooled, boxes.cut_out):
        torch.testing.assert_close(cut(maps, corners, 8)[0], expected)
        torch.testing.assert_close(cut(maps, corners.roll(2, dims=2), 8)[0], expected.flip(1, 2))


@pytest.mark.parametrize("seed", range(3))
def test_suppression_keeps_what_torchvisions_does(seed):
    random = torch.Generator().manual_seed(seed)
    corners = boxes.around(
        100 * torch.rand(1, 150, 2, generator=random), 20 + 5 * torch.rand(1, 150, 2, generator=random)
    )
    scores, classes = torch.rand(1, 150, generator=random), torch.zeros(1, 150, dtype=torch.long)
    kept = merged(corners, scores, classes)[1][0].nonzero()[:, 0]
    assert kept.tolist() == sorted(batched_nms(corners[0], scores[0], classes[0], 0.5).tolist())
