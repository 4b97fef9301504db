"""The defaults of `pretrain` that follow from the run: its length, its first weights and its views."""

import json

import pytest
import torch
from helpers import SMALL_PROJECTOR, TINY, opened, striped_set, weights_of

import regraft
from regraft.data.sources import open_splits
from regraft.research.pretraining import pretrain_briefly

IMAGES, LABELS = striped_set(4)


def pretrained(out, **settings):
    """Return the settings that a run of 12 images has used."""
    pretrain_briefly(open_splits(IMAGES, LABELS)["train"], out, SMALL_PROJECTOR | {"precision": "float32"} | settings)
    return json.loads((out / "run.json").read_text())["settings"]


def test_the_target_of_a_short_run_follows_faster_unless_its_momentum_is_given(tmp_path):
    short = TINY | {"objective": "byol", "epochs": 1}
    assert pretrained(tmp_path / "open", **short)["target_momentum"] == 0.9
    assert pretrained(tmp_path / "given", **short, target_momentum=0.999)["target_momentum"] == 0.999


def test_batch_norm_ends_with_the_statistics_of_plain_images_and_training_is_unchanged(tmp_path):
    byol = TINY | {"objective": "byol", "epochs": 2, "snapshots": 2}
    pretrained(tmp_path / "refreshed", **byol)
    pretrained(tmp_path / "kept", **byol, refresh_batch_norm=False)
    for folder in ("refreshed", "refreshed/snapshots/epoch-0001", "kept"):
        encoder = opened(str(tmp_path / folder))
        with torch.no_grad():
            maps = encoder.net.conv1(encoder.normalised(torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255))
        is_plain = torch.allclose(encoder.net.bn1.running_var, maps.var(dim=(0, 2, 3)), rtol=1e-3)
        assert is_plain == (folder != "kept")
    refreshed, kept = (weights_of(tmp_path / name) for name in ("refreshed", "kept"))
    assert all(torch.equal(refreshed[name], kept[name]) for name in kept if name.endswith(("weight", "bias")))


def test_pretrained_weights_move_a_tenth_as_far_unless_the_rate_is_given(tmp_path):
    start = regraft.pretrain(IMAGES, LABELS, out=tmp_path / "start", epochs=1, **TINY, **SMALL_PROJECTOR)
    assert json.loads((start / "run.json").read_text())["settings"]["encoder_lr_factor"] == 1
    steps = {}
    for name, given in {"open": {}, "given": {"lr": 0.4}}.items():  # which is the default rate
        pretrained(tmp_path / name, encoder=str(start), epochs=1, **given)
        before, after = weights_of(start), weights_of(tmp_path / name)
        steps[name] = [
            float((after[key] - before[key]).norm()) for key in ("encoder.net.conv1.weight", "classifier.weight")
        ]
    assert steps["open"] == pytest.approx([steps["given"][0] / 10, steps["given"][1]], rel=0.01)
