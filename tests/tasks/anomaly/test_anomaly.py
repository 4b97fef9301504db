"""Finding defects: tiles, the heads, the layouts, the maps, and what the user is told."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import TINY, inspected_set, save, write_parts
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score

import regraft
from regraft import RegraftError
from regraft.data.folds import Folds
from regraft.data.sources import open_images
from regraft.features.tiling import Tiling
from regraft.pipeline.exporting.tiles import GraphTiling
from regraft.tasks.anomaly.heads import best_of, nested_choices
from regraft.tasks.anomaly.patch_targets import patch_targets
from regraft.tasks.patch_bags import Background, MatchedFilters, Sample
from regraft.tasks.whole_image.search import loop
from regraft.tasks.whole_image.search.proposals import other_heads

SMALL = TINY | {"size": 144}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    write_parts(root / "train", 20, 4, seed=0)
    write_parts(root / "test", 8, 8, seed=1, masks=root / "masks")
    return root


@pytest.fixture(scope="module")
def fitted(parts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finder")
    return regraft.fit(parts, task="anomaly", out=folder, precision="float32", **SMALL), folder


@settings(max_examples=40, derandomize=True, deadline=None)
@given(size=st.integers(8, 1500), usual=st.floats(0.05, 20), sides=st.tuples(*[st.integers(200, 4000)] * 2))
def test_tiles_join_into_the_frame_that_they_were_cut_from(size, usual, sides):
    tiling, aspect = Tiling.planned(size, usual, stride=28), sides[0] / sides[1]
    width, height = tiling.frame(aspect)
    assert max(width / height / aspect, height / width * aspect) <= 1.001 + 1.5 * 28 / min(width, height)
    assert width * height <= 2 * max(size, 28) ** 2 or min(width, height) == 28 * tiling.tile
    places = torch.arange(2.0 * width * height).view(2, 1, height, width)
    assert torch.equal(tiling.mapped(lambda tiles: tiles[..., ::28, ::28], places), places[..., ::28, ::28])

    def from_its_corner(tiles):
        return (tiles - tiles[..., :1, :1])[..., ::28, ::28]

    in_graph = GraphTiling(**asdict(tiling))
    assert in_graph.frame_for(*sides) == (width, height)
    assert torch.equal(in_graph.mapped(from_its_corner, places), tiling.mapped(from_its_corner, places))


def test_a_frame_keeps_its_aspect_ratio():
    tiling = Tiling.planned(448, 1.0, stride=14)
    assert (tiling.frame(1.02), tiling.tile) == ((448, 448), 32)
    assert [tiling.frame(aspect) for aspect in (4 / 3, 1 / 4)] == [(602, 448), (448, 1792)]
    width, height = Tiling.planned(2000, 1.5, stride=14).frame(0.25)
    assert (width / height, width * height) == pytest.approx((0.25, 2000**2), rel=0.03)


def test_the_filter_finds_a_faint_target_that_three_bags_share():
    spreads, target = torch.linspace(0.5, 2, 24), torch.eye(24)[0] * 4
    bags = torch.randn(3, 200, 24) * spreads
    bags[:, 0] += target
    filters = MatchedFilters(Background.of(torch.randn(5000, 24) * spreads))
    weight, bias = filters.fit(bags, list((bags / spreads).square().sum(dim=2)))
    responses = torch.randn(5000, 24) * spreads @ weight + bias
    assert (float(responses.mean()), float(responses.std())) == pytest.approx((0, 1), abs=0.06)
    assert (bags @ weight).argmax(dim=1).tolist() == [0, 0, 0]


def test_the_memory_is_bounded_and_keeps_rare_patches():
    patches = torch.cat([torch.randn(2000, 8) * 0.1, 10 * torch.eye(8)])
    memory = Sample(patches, np.arange(2008) // 502, torch.ones(2008)).coreset(seed=0, size=48)
    assert len(memory.patches) <= 48
    nearest = memory.nearest_by_image(patches, images=5)
    torch.testing.assert_close(
        nearest.amin(dim=1), torch.cdist(patches, memory.patches).amin(dim=1) ** 2, atol=1e-3, rtol=0
    )
    assert nearest[-8:, 3].max() < 1e-3
    assert nearest[:, 4].isinf().all()


def test_a_memory_that_is_merged_as_images_stream_by_forgets_none_of_them():
    kinds = 3 * torch.eye(40)[:, None] + 0.1 * torch.randn(40, 100, 40, generator=torch.Generator().manual_seed(0))
    memory = Sample(kinds[0], np.zeros(100, int), torch.ones(100))
    for row in range(1, 40):
        memory = memory.with_images([kinds[row]], np.array([row])).coreset(seed=row, size=96)
    assert len(memory.patches) <= 96
    assert torch.zeros(40).index_add(0, torch.from_numpy(memory.owners), memory.weights).tolist() == [100] * 40


@pytest.mark.parametrize(("misranked", "kept"), [((0, 0), 0), ((8, 0), 0), ((300, 230), 0), ((300, 150), 1)])
def test_the_prior_decides_close_results(misranked, kept):
    rivals = np.array([[*range(1000), 999.5 - count] for count in misranked])
    assert best_of(rivals, np.arange(1001) == 1000) == kept


def test_the_choice_among_rivals_does_not_flatter_the_stated_figure():
    is_defect, images = np.arange(30) < 10, np.arange(30)
    folds, winners, stated = Folds(is_defect.astype(int), images), [], []
    for rivals in np.random.default_rng(0).normal(size=(50, 4, 30)):  # none is better than guessing
        winners.append(rivals[best_of(rivals, is_defect)])
        stated.append(rivals[nested_choices(rivals, is_defect, folds), images])
    assert roc_auc_score(np.tile(is_defect, 50), np.ravel(winners)) > 0.55
    assert roc_auc_score(np.tile(is_defect, 50), np.ravel(stated)) == pytest.approx(0.5, abs=0.035)


def test_a_light_that_the_defects_happen_to_share_is_not_taken_for_them():
    images, is_defect = inspected_set(30, 0)[0], np.arange(30) < 10
    images[is_defect, ..., 0] -= 10
    images[:, 8:16, 8:16] = np.random.default_rng(0).integers(0, 255, (30, 1, 1, 3))
    labelled = {"data": images, "labels": np.where(is_defect, "defect", "good"), "task": "anomaly"}
    assert regraft.fit(**labelled, head="whole", **TINY).validation.auroc > 0.95
    assert regraft.fit(**labelled, **TINY).validation.auroc < 0.8


def test_small_defects_are_found_and_placed(fitted):
    model, folder = fitted
    assert (model.classes, model.head) == (("good", "defect"), "patches")
    assert (model.test.auroc, model.test.recall, model.test.masks) == (1, 1, 8)
    assert model.test.peak_on_mask >= 0.75
    assert model.test.pixel_auroc > 0.95
    assert regraft.load(folder).operating_point == model.operating_point
    page = (folder / "report.html").read_text()
    assert all(text in page for text in ("catches 100.0% of 8 test defects", "What a higher recall costs", "Caught"))


def test_drawing_gives_a_picture_and_a_map_of_the_whole_frame(fitted, parts, tmp_path):
    images = sorted((parts / "test" / "defect").iterdir())[:2]
    wide = save(tmp_path / "more" / images[0].name, Image.open(images[0]).resize((300, 70)))
    (tmp_path / "more" / "broken.png").write_bytes(b"no")
    rows = regraft.predict(
        fitted[1], [*images, wide, wide.with_name("broken.png")], draw=tmp_path / "drawn", out=tmp_path / "rows.csv"
    )
    assert (tmp_path / "rows.csv").read_text().splitlines()[0] == "file,label,score,error"
    assert (rows[3].label, rows[3].score, bool(rows[3].error)) == (None, None, True)
    assert np.load(tmp_path / "drawn" / f"{wide.stem}-2.npy").shape == (70, 300)
    for image in images:
        scores, mask = (
            np.load(tmp_path / "drawn" / f"{image.stem}.npy"),
            np.array(Image.open(parts / "masks" / image.name)),
        )
        assert scores[mask > 0].mean() > scores[mask == 0].mean() + 3 * scores[mask == 0].std()
        assert (tmp_path / "drawn" / f"{image.stem}.jpg").is_file()


def test_the_onnx_file_has_the_score_the_map_and_the_threshold(fitted, parts, tmp_path):
    files = [next((parts / "test" / kind).iterdir()) for kind in ("good", "defect", "good")]
    mixed = [np.array(Image.open(files[1]))[:, :width] for width in (96, 40)]
    session = onnxruntime.InferenceSession(regraft.export(fitted[1], tmp_path / "finder.onnx", images=mixed))
    scores, maps, is_defect = session.run(None, {"images": np.stack([Image.open(file) for file in files])})
    assert scores == pytest.approx([row.score for row in fitted[0].predict(files)], rel=0.05, abs=0.3)
    assert is_defect.tolist() == [False, True, False]
    assert maps.shape == (3, 15, 22)
    stated = session.get_modelmeta().custom_metadata_map["threshold"]
    assert float(stated) == pytest.approx(fitted[0].operating_point.threshold)
    for size, grid in (((120, 120), (18, 18)), ((600, 120), (15, 75)), ((120, 360), (45, 15))):
        frame = tuple(8 * side for side in grid[::-1])
        for own, tolerance in ((frame, 0.005), (size, 0.05)):
            batch = np.stack([Image.open(file).resize(own) for file in files])
            scores, maps, _ = session.run(None, {"images": batch})
            assert maps.shape == (3, *grid)
            expected = [row.score for row in fitted[0].predict(batch)]
            assert scores == pytest.approx(expected, rel=tolerance, abs=6 * tolerance)


def test_a_portable_file_says_which_shapes_it_takes(fitted, parts, tmp_path):
    images, path = sorted((parts / "test" / "good").iterdir())[:2], tmp_path / "finder.onnx"
    square = save(tmp_path / "square.png", Image.open(images[0]).crop((0, 0, 64, 64)))
    with pytest.raises(RegraftError, match=r"only images in the shape of 176×120, unlike .*square\.png"):
        regraft.export(fitted[0], path, portable=True, images=[*images, square])
    regraft.export(fitted[0], path, portable=True, images=images)
    least, most = json.loads((tmp_path / "finder.onnx.json").read_text())["input"]["aspects"]
    assert 1.3 < least < 96 / 64 < most < 1.7


def test_an_image_too_thin_for_the_memory_is_refused_and_not_squeezed(fitted):
    thin, usual = fitted[0].predict([np.zeros((2, 2000, 3), np.uint8), inspected_set(1, 0)[0][0]])
    assert (thin.error, usual.label) == ("it is 1000 times as long as wide: cut it into pieces", "good")


def test_a_student_sets_its_threshold_on_images_that_have_taught_it_nothing(fitted, parts, tmp_path):
    arguments = {"encoder": "resnet10-narrow", "scratch": True, "epochs": 2, "out": tmp_path}
    student = regraft.distill(fitted[1], parts, **arguments)
    assert (student.operating_point.normal_images, student.operating_point.defects) == (10, 4)
    assert regraft.evaluate(tmp_path, parts).auroc == student.test.auroc > 0.95
    first, last = (json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert last < first
    assert "Same answer as the teacher" in (tmp_path / "report.html").read_text()

    unlearnt = regraft.load(fitted[1])  # the teacher's head has learnt from every image, so none of it may be passed on
    for buffer in unlearnt.network.head.buffers():
        buffer.zero_()
    assert regraft.distill(unlearnt, parts / "train", **arguments | {"out": None}).out_of_fold == student.out_of_fold


def test_the_map_that_a_student_learns_is_high_on_the_made_up_defects(fitted):
    targets = patch_targets(fitted[0], open_images(inspected_set(4, 0, seed=3)[0]), 3, copies=1, seed=0, budget=None)
    assert (len(targets.frames), targets.counts) == (8, (3, 1, 0))
    changes = np.abs(np.diff(np.array(targets.frames, float), axis=0)[::2]).reshape(4, 15, 8, 22, 8, 3).mean((2, 4, 5))
    maps = torch.stack(targets.maps).numpy()
    assert 0.6 < np.mean(changes == 0) < 0.98
    assert maps[1::2][changes > 10].mean() > 1 > 0 > maps[::2].mean()


def test_a_student_of_good_parts_alone_finds_defects(fitted, parts):
    arguments = {"encoder": "resnet10-narrow", "scratch": True, "epochs": 1, "test": parts / "test"}
    student = regraft.distill(fitted[0], sorted((parts / "train" / "good").iterdir())[:8], ["good"] * 8, **arguments)
    assert (student.head, student.operating_point.normal_images) == ("memory", 4)
    assert student.test.auroc > 0.95


def test_a_table_of_predictions_is_a_table_of_labels(fitted, parts, tmp_path):
    regraft.predict(fitted[0], parts / "test", out=tmp_path / "rows.csv", sort_into=tmp_path / "sorted")
    for data in (tmp_path / "rows.csv", tmp_path / "sorted"):
        scores = regraft.evaluate(fitted[0], data)
        assert (scores.recall, scores.false_alarms) == (1, 0)


def test_the_layout_of_mvtec_needs_no_flag(parts, tmp_path):
    shutil.copytree(parts / "train" / "good", tmp_path / "train" / "good")
    shutil.copytree(parts / "test" / "good", tmp_path / "test" / "good")
    for number, file in enumerate(sorted((parts / "test" / "defect").iterdir())):
        kind, name = ("bent", "cut")[number % 2], f"{number // 2:03}"  # both kinds use the same names
        save(tmp_path / "test" / kind / f"{name}.png", Image.open(file))
        save(tmp_path / "ground_truth" / kind / f"{name}_mask.png", Image.open(parts / "masks" / file.name))
    assert regraft.check(tmp_path).error is None
    model = regraft.fit(tmp_path, **SMALL)
    assert (model.task, model.head, model.test.masks, list(model.test.per_class)) == (
        "anomaly",
        "memory",
        8,
        ["bent", "cut", "good"],
    )
    assert min(model.test.auroc, model.test.pixel_auroc) > 0.95
    assert regraft.evaluate(model, tmp_path / "test").pixel_auroc == model.test.pixel_auroc
    assert (model.validation.auroc, model.operating_point.recall) == (None, None)
    assert "nothing shows that the model finds any" in model.validation.caveats()[0]
    assert model.operating_point.false_alarms == pytest.approx(0.05, abs=2e-3)


def test_one_class_needs_a_usual_name_or_the_flag(parts, tmp_path):
    shutil.copytree(parts / "test" / "good", tmp_path / "washers")
    with pytest.raises(RegraftError, match="fit with --task anomaly"):
        regraft.fit(tmp_path, **TINY)
    assert regraft.fit(tmp_path, task="anomaly", **TINY).classes == ("washers", "defect")
    assert regraft.fit(parts / "test" / "good", **TINY).classes == ("good", "defect")
    assert regraft.fit(inspected_set(4, 0)[0], task="anomaly", normal="fine", **TINY).classes == ("fine", "defect")


@pytest.mark.parametrize(
    ("labels", "wrong", "message", "cure"),
    [
        ("aaaabb", {}, "unclear which of a, b .* --normal", {"normal": "A"}),
        ("aaaabb", {"normal": "c"}, "no class for --normal called 'c'", {"normal": "a"}),
        ("aaaaaa", {"recall": 0.9}, "needs examples of defects", {"false_alarms": 0.2}),
        ("aaaabb", {"normal": "a", "head": "patches"}, "at least 3 defects", {"normal": "a"}),
        ("aaaaaa", {"head": "joined"}, "no head for anomalies called 'joined'", {"head": "memory"}),
        ("abbbbb", {"normal": "a"}, "only one distinct image", {"normal": "b"}),
    ],
)
def test_what_cannot_be_done_is_refused_with_a_cure(labels, wrong, message, cure):
    images = inspected_set(6, 0)[0]
    with pytest.raises(RegraftError, match=message):
        regraft.fit(images, list(labels), task="anomaly", **TINY, **wrong)
    assert regraft.fit(images, list(labels), task="anomaly", **TINY, **cure).operating_point.normal_images >= 4


def test_fit_says_so_when_it_cannot_tell_good_from_bad(tmp_path, without_charts):
    model = regraft.fit(inspected_set(40, 0)[0], ["good", "bad"] * 20, task="anomaly", out=tmp_path, **TINY)
    assert "cannot tell defects from normal images" in model.validation.caveats()[0]
    missed = sum(row["truth"] == "bad" and row["label"] == "good" for row in model.out_of_fold)
    assert f"It misses {missed} of 20 images" in (tmp_path / "report.html").read_text()


def test_copies_neither_lower_the_scores_nor_count_as_evidence():
    images = inspected_set(10, 0)[0]
    once, twice = (regraft.fit(np.concatenate([images] * count), task="anomaly", **TINY) for count in (1, 2))
    assert twice.operating_point.normal_images == 10
    new = inspected_set(6, 0, seed=5)[0]
    assert [row.score for row in twice.predict(new)] == pytest.approx(
        [row.score for row in once.predict(new)], abs=0.05
    )


def test_parts_that_are_nearly_identical_are_still_told_apart(caplog):
    image = np.array(Image.fromarray(np.random.default_rng(0).integers(0, 200, (9, 9, 3), np.uint8)).resize((96, 64)))
    images = (image + np.random.default_rng(0).integers(0, 2, (8, *image.shape))).astype(np.uint8)
    assert regraft.fit(images, task="anomaly", **TINY).operating_point.normal_images == 8
    assert "taken for different parts" in caplog.text


def test_every_image_of_a_large_set_is_learnt_from_and_scored_without_itself():
    images = inspected_set(500, 0)[0]
    rare = np.arange(20) * 25
    images[rare, :24, :24] = np.random.default_rng(0).integers(0, 256, (20, 1, 1, 3))
    model = regraft.fit(np.concatenate([images, images[-40:]]), task="anomaly", **TINY)
    assert len(model.network.head.memory) <= 6144
    assert model.operating_point.normal_images >= 500
    held_out = np.array([row["score"] for row in model.out_of_fold])
    learnt, new = ([row.score for row in model.predict(own)] for own in (images[rare], inspected_set(100, 0, 1)[0]))
    assert max(learnt) < np.sort(held_out)[-15]
    assert np.percentile(held_out, [5, 50]) == pytest.approx(np.percentile(new, [5, 50]), abs=0.2 * np.std(new) + 0.02)


def test_only_a_time_limit_leaves_images_out(caplog):
    assert regraft.fit(inspected_set(30, 0)[0], task="anomaly", time="1s", **TINY).operating_point.normal_images == 10
    assert "--time allows only 10 of the 30 images" in caplog.text


def test_a_change_of_the_whole_frame_is_caught_by_either_head():
    images = inspected_set(24, 0)[0]
    images[18:, ..., 0] //= 2
    for head in ("whole", "memory"):
        model = regraft.fit(images, ["ok"] * 18 + ["pale"] * 6, task="anomaly", head=head, time="1m", **TINY)
        assert (model.head, model.validation.auroc) == (head, 1)
        assert [row.label for row in model.predict(images[18:])] == ["defect"] * 6


def test_a_damaged_config_is_refused(fitted, tmp_path):
    folder = Path(shutil.copytree(fitted[1], tmp_path / "copy"))
    config = json.loads((folder / "config.json").read_text())
    config["tiling"]["rows"] = 10**9
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(RegraftError, match="is damaged"):
        regraft.load(folder)


def test_the_search_takes_the_patch_head_for_classes_that_differ_in_a_detail(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "TIMED", [other_heads.propose_patches])
    small = TINY | {"size": 64, "cut": "layer1"}
    quick = regraft.fit(*marked_set(24), **small)
    searched = regraft.fit(*marked_set(24), time="5m", out=tmp_path, **small)
    new = marked_set(12, seed=1)
    assert searched.head == "patches"
    assert regraft.evaluate(tmp_path, *new).accuracy > regraft.evaluate(quick, *new).accuracy + 0.15
    assert "A filter for each class" in (tmp_path / "report.html").read_text()


def marked_set(each, seed=0):
    """Grain of any pale colour, with a small red or blue dot somewhere."""
    random, labels = np.random.default_rng(seed), ["red", "blue"] * each
    images = random.normal(random.uniform(90, 170, (len(labels), 1, 1, 3)), 6, (len(labels), 64, 64, 3)).astype(
        np.uint8
    )
    for image, label, (y, x) in zip(images, labels, random.integers(4, 56, (len(labels), 2)), strict=True):
        image[y : y + 3, x : x + 3] = (255, 0, 0) if label == "red" else (0, 0, 255)
    return images, labels
