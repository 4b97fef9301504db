import csv

import numpy as np
import pytest
import torch
from helpers import TINY, painted_set, write_painted
from PIL import Image
from sklearn.metrics import jaccard_score

import regraft
from regraft.data.masks.sources import open_masks
from regraft.data.tables.columns import Columns
from regraft.tasks.segmentation.offsets import best_offsets
from regraft.tasks.segmentation.scores import counts_of, score
from regraft.tasks.segmentation.task import mask_from

pytestmark = pytest.mark.usefixtures("without_charts")
QUICK = TINY | {"size": 64, "cut": "layer1", "folds": 2, "cached_views": 20, "epochs": 4, "precision": "float32"}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("painted")
    write_painted(root / "data", 10)
    return root, regraft.fit(root / "data", out=root / "model", **QUICK)


def mean_iou(masks, truth):
    return jaccard_score(np.ravel(truth), np.ravel(masks), average="macro")


def test_it_learns_and_states_about_what_new_images_give(fitted):
    root, model = fitted
    images, truth = painted_set(10, seed=1)
    true = mean_iou([row.mask for row in model.predict(images)], truth)
    assert model.classes == ("background", "disc", "<bar>")
    assert true > 0.85
    assert true - 0.12 < model.validation.mean_iou < true  # each of two heads has learnt from half of the images
    assert regraft.evaluate(model, images, list(truth)).mean_iou == pytest.approx(true)
    page = (root / "model" / "report.html").read_text()
    assert not [text for text in ("Best", "Typical", "Worst", "Label an image like", "&lt;bar&gt;") if text not in page]
    assert "<bar>" not in page


def test_masks_are_written_upright_with_the_shares_of_the_rows(fitted, tmp_path):
    (image,), (truth,) = painted_set(1, seed=2)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(image)).resize((72, 96)).save(tmp_path / "leaf.png", exif=exif)
    (tmp_path / "broken.png").write_text("no image")
    files = [tmp_path / "leaf.png", tmp_path / "broken.png"]
    row, broken = regraft.predict(fitted[1], files, masks=tmp_path / "masks", out=tmp_path / "rows.csv")
    (written,) = map(Image.open, (tmp_path / "masks").iterdir())
    assert (written.mode, written.size, broken.mask) == ("P", (96, 72), None)
    assert np.array_equal(written, row.mask)
    assert mean_iou(np.asarray(written.resize((64, 48))), truth) > 0.8
    with (tmp_path / "rows.csv").open() as file:
        header, first, _ = csv.reader(file)
    assert header == ["file", "area_background", "area_disc", "area_<bar>", "error"]
    assert list(map(float, first[1:4])) == pytest.approx(np.bincount(row.mask.ravel()) / row.mask.size, abs=1e-4)


def test_a_large_image_is_shrunk_or_tiled_as_its_content_calls_for(fitted):
    images, truths = painted_set(64, seed=3)
    mosaic, truth = (np.vstack([np.hstack(row) for row in np.split(each, 8)]) for each in (images, truths))
    sharper = images[0].repeat(8, 0).repeat(8, 1)
    of_mosaic, of_sharper = (row.mask for row in fitted[1].predict([mosaic, sharper]))
    assert mean_iou(of_mosaic, truth) > 0.85
    assert mean_iou(of_sharper[4::8, 4::8], fitted[1].predict([images[0]])[0].mask) > 0.9


def test_strips_leave_no_seam(fitted):
    network, frames = fitted[1].network, torch.rand(1, 3, 192, 64)
    with torch.no_grad():
        in_strips = network.in_strips(frames, [0, 1], pixels=32 * 64)[0]
        torch.testing.assert_close(in_strips, network(frames)["probabilities"], atol=1e-4, rtol=0)


def test_a_mask_is_the_likeliest_class_after_bilinear_enlarging():
    probabilities = torch.rand(1, 3, 20, 30)
    expected = torch.nn.functional.interpolate(probabilities, (1100, 1500), mode="bilinear")[0].numpy().argmax(axis=0)
    assert (mask_from(probabilities[0].numpy(), (1500, 1100)) == expected).mean() > 0.9999


def test_strokes_teach_whole_masks_and_promise_nothing_of_them():
    (images, truth), (new, new_truth) = painted_set(10), painted_set(5, seed=1)
    strokes = np.where(np.arange(48)[:, None] % 12 == 6, truth, 255).astype(np.uint8)
    model = regraft.fit(images, list(strokes), **QUICK)
    assert mean_iou([row.mask for row in model.predict(new)], new_truth) > 0.75
    assert model.validation.figures()[0][0] == "mean IoU on the strokes alone"
    assert model.validation.share_error is None


def test_no_head_learns_from_the_images_that_score_it():
    """One image and its copy hold a fourth class, which only a head that has seen either can find."""
    images, masks = painted_set(7)
    images[0, 10:38, 10:40], masks[0, 10:38, 10:40] = (20, 20, 250), 3
    images[1], masks[1] = images[0], masks[0]
    model = regraft.fit(images, list(masks), **QUICK | {"folds": 3, "cached_views": 14})
    assert model.validation.per_class["3"]["iou"] == 0
    assert regraft.evaluate(model, images, list(masks)).per_class["3"]["iou"] > 0.5


def scored(truths, masks, groups, **options):
    labelled = open_masks(np.zeros((*truths.shape, 3), np.uint8), list(truths), Columns())["train"]
    counts = np.stack([counts_of(*pair, 3) for pair in zip(truths, masks, strict=True)])
    return score(labelled, counts, groups, 3, **options)


def test_scores_leave_out_unlabelled_pixels_and_count_a_group_once():
    truths = painted_set(12)[1]
    masks = np.stack([np.roll(truth, number % 4, axis=1) for number, truth in enumerate(truths)])
    truths[:, :9] = 255
    scores, known = scored(truths, masks, np.arange(12)), truths[:, 9:]
    assert scores.mean_iou == pytest.approx(mean_iou(masks[:, 9:], known))
    errors = np.abs((masks[:, 9:] == 1).mean(axis=(1, 2)) - (known == 1).mean(axis=(1, 2)))
    assert scores.per_class["1"]["share_error"] == pytest.approx(errors.mean())
    copied = scored(truths.repeat(3, 0), masks.repeat(3, 0), np.arange(12).repeat(3))
    assert copied.interval == pytest.approx(scores.interval)


def test_the_interval_holds_over_redrawn_images():
    random, truths = np.random.default_rng(0), painted_set(300)[1]
    masks = np.stack([np.roll(truth, random.geometric(0.5) - 1, axis=1) for truth in truths])
    labelled = open_masks(np.zeros((*truths.shape, 3), np.uint8), list(truths), Columns())["train"]
    counts, true = np.stack([counts_of(*pair, 3) for pair in zip(truths, masks, strict=True)]), mean_iou(masks, truths)
    draws = random.integers(300, size=(100, 20))
    intervals = [score(labelled.subset(rows), counts[rows], np.arange(20), 3).interval for rows in draws]
    assert 88 <= sum(low <= true <= high for low, high in intervals) < 100


def test_a_held_out_interval_reaches_up_to_what_the_mean_of_the_heads_may_gain():
    truths = np.tile(np.uint8([0, 0, 1, 1]), (12, 4, 1))
    masks = np.tile(np.uint8([0, 1, 1, 1]), (12, 4, 1))  # every image has IoUs of 1/2 and 2/3, so there is no spread
    assert scored(truths, masks, np.arange(12)).interval == pytest.approx((7 / 12, 7 / 12))
    held_out = scored(truths, masks, np.arange(12), cross_validated=True)
    assert (held_out.mean_iou, *held_out.interval) == pytest.approx((7 / 12, 7 / 12, 7.5 / 12))
    assert next(iter(held_out.per_class.values()))["interval"] == pytest.approx([0.5, 0.55])


def test_offsets_undo_a_bias_and_leave_a_fair_head_alone():
    random = np.random.default_rng(0)
    truth = random.integers(3, size=20_000)
    logits = 2 * (2 * np.eye(3)[truth] + random.normal(size=(len(truth), 3)))
    assert best_offsets(logits, truth).tolist() == [0, 0, 0]
    offsets = best_offsets(logits - (0, 0, 2), truth)
    assert offsets[2] - offsets[:2].mean() == pytest.approx(2, abs=0.6)
