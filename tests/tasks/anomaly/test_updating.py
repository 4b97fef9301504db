"""Updating a defect model: new good parts, new defects, corrections, and more images than a run can keep."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TINY, inspected_set, save

import regraft
from regraft import RegraftError
from regraft.core import limits

pytestmark = pytest.mark.usefixtures("without_charts")
SMALL = TINY | {"size": 96, "task": "anomaly", "precision": "float32"}


def parts(good, defects, seed=0):
    return inspected_set(good, defects, seed)[0], ["good"] * good + ["spot"] * defects


def under_another_lamp(count, seed):
    return (parts(count, 0, seed)[0] * np.linspace((1.3, 1, 0.5), (0.4, 0.7, 1.2), 96)).clip(0, 255).astype(np.uint8)


def scores(model, images):
    return np.array([row.score for row in model.predict(images)])


def flagged(model, images):
    return np.mean([row.label == "defect" for row in model.predict(images)])


@pytest.fixture(scope="module")
def of_good_parts():
    return regraft.fit(*parts(12, 0), **SMALL)


def test_new_defects_give_the_model_of_one_fit(of_good_parts):
    (old, old_labels), (new, labels), others = parts(12, 0), parts(2, 5, seed=1), parts(3, 3, seed=2)[0]
    updated = regraft.update(of_good_parts, new, labels, recall=0.8)
    whole = regraft.fit([*old, *new], old_labels + labels, recall=0.8, **SMALL)
    assert (of_good_parts.head, updated.head) == ("memory", whole.head)
    np.testing.assert_allclose(scores(updated, others), scores(whole, others), atol=0.01)
    assert updated.operating_point.threshold == pytest.approx(whole.operating_point.threshold, abs=0.01)
    assert str(updated.validation) == str(whole.validation)


def test_new_good_parts_end_the_false_alarms_of_another_lamp(of_good_parts):
    new, later = under_another_lamp(12, seed=1), under_another_lamp(10, seed=2)
    beside = regraft.update(of_good_parts, new, ["good"] * 12)
    instead = regraft.update(of_good_parts, new, ["good"] * 12, drop="good")
    assert flagged(of_good_parts, later) == 1
    assert max(flagged(beside, later), flagged(instead, later), flagged(beside, parts(10, 0, seed=3)[0])) <= 0.3
    assert (beside.validation.images, instead.validation.images) == (24, 12)
    with pytest.raises(RegraftError, match="is the normal class"):
        regraft.update(of_good_parts, drop="good")


def test_a_defect_that_was_learnt_as_good_leaves_the_memory():
    images = parts(12, 1)[0]
    model = regraft.fit(images, ["good"] * 13, **SMALL)
    updated = regraft.update(model, images[12:], ["spot"])
    assert (flagged(model, images[12:]), flagged(updated, images[12:])) == (0, 1)
    assert updated.changes.corrections == (("#12", "good", "spot"),)


def test_a_threshold_alone_keeps_the_scores(of_good_parts, tmp_path):
    images, threshold = parts(2, 2, seed=1)[0], float(of_good_parts.network.threshold)
    regraft.update(of_good_parts, false_alarms=0.3, out=tmp_path)
    updated = regraft.update(tmp_path, false_alarms=0.4)
    assert np.array_equal(scores(updated, images), scores(of_good_parts, images))
    assert float(updated.network.threshold) < threshold == float(of_good_parts.network.threshold)
    assert updated.operating_point == regraft.fit(*parts(12, 0), false_alarms=0.4, **SMALL).operating_point
    assert updated.changes.before.false_alarms < updated.changes.after.false_alarms


def test_images_that_there_is_no_room_for_stay_in_the_memory(of_good_parts, tmp_path, monkeypatch):
    one_image = of_good_parts.learnt.features["patches"].nbytes / 12
    monkeypatch.setattr(limits, "LEARNT_BYTES", replace(limits.LEARNT_BYTES, most=int(60 * one_image)))
    images, labels = parts(50, 0)
    model = regraft.fit(images, labels, out=tmp_path, **SMALL)
    assert (tmp_path / "learnt.npz").stat().st_size <= limits.LEARNT_BYTES.most
    updated = regraft.update(tmp_path, *parts(1, 0, seed=1))
    assert updated.validation.images < model.validation.images
    of_the_others, head = torch.tensor(model.learnt.features["memory"]).float(), updated.network.head
    assert (torch.cdist(of_the_others, head.memory / head.scales).amin(dim=1) < 0.005).float().mean() > 0.5


def test_loose_images_are_good_only_where_that_is_clear(of_good_parts, tmp_path):
    for folder in ("monday", "defects", "new/ok"):
        save(tmp_path / folder / "0.png", parts(1, 0, seed=1)[0][0])
    assert regraft.update(of_good_parts, tmp_path / "monday").operating_point.normal_images == 13
    with pytest.raises(RegraftError, match="subfolder called 'good'"):
        regraft.update(of_good_parts, tmp_path / "defects")
    with pytest.raises(RegraftError, match="calls its normal images 'ok'"):
        regraft.update(of_good_parts, tmp_path / "new")
