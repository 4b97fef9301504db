import json
import math
import tomllib
from dataclasses import asdict, fields

import numpy as np
import pytest
import torch
from helpers import opened, striped_set, write_scenes
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from strategies import TOML_VALUES

import regraft
from regraft import RegraftError
from regraft.core.recipes import pinned_settings, shipped_recipes
from regraft.core.settings import FitSettings
from regraft.networks.encoders.model_files import write_folder

WRITERS = (
    "regraft.train.loop.save_checkpoint",
    "regraft.research.pretraining.save_encoder",
    "regraft.research.pretraining.write_pretrain_page",
)


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if "rcnn" not in name])  # see test_detection
def test_every_shipped_recipe_takes_real_steps(name, tmp_path, monkeypatch, without_charts):
    """With its own network, optimiser and views, on fewer and smaller images.

    Saving a ResNet-50 and its report takes longer than the steps do, and other tests cover both.
    """
    for writer in WRITERS:
        monkeypatch.setattr(writer, lambda *arguments, **keywords: None)
    recipe = tomllib.loads(shipped_recipes()[name].read_text())
    assert recipe["about"].keys() == {"run", "cost", "result"}
    if recipe["command"] == "pretrain":
        # MoCo and SupCon normalise two images at a time, which takes a last map of more than one cell.
        size = 64 if recipe["objective"] in ("moco", "supcon") else 32
        regraft.pretrain(*striped_set(2), out=tmp_path, recipe=name, epochs=2, size=size, stem_stride=4)
    else:
        size = 64 if name == "hybrid-cvt" else 32  # its patch needs a map of 4 x 4 at layer3
        encoder = {"encoder": "resnet18", "scratch": True, "size": size, "stem_stride": 4}
        regraft.fit(*striped_set(2, classes=2), out=tmp_path, recipe=name, epochs=2, **encoder)
    first, second = (json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").open())
    assert math.isfinite(second)
    assert second != first
    used = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert (used["lr"], used["augment"], used["epochs"]) == (recipe["lr"], recipe["augment"], 2)


def test_the_detection_recipe_is_the_usual_1x_baseline(tmp_path, monkeypatch):
    """detectron2's: short sides of 640 to 800 px, 1,000 proposals of 2,000, and frozen BatchNorm in a batch of 16."""

    class StoppedError(Exception):
        pass

    def stop(objective, batches, *others, **keywords):
        raise StoppedError(objective.network.train(), batches)

    monkeypatch.setattr("regraft.tasks.learner.Loop", stop)
    encoder = opened("resnet10-narrow", scratch=True, size=96)
    write_folder(
        tmp_path / "encoder", "encoder", {"encoder": asdict(encoder.spec)}, encoder.state_dict(prefix="encoder.")
    )
    with pytest.raises(StoppedError) as stopped:
        regraft.fit(write_scenes(tmp_path / "scenes", 2), recipe="mask-rcnn-1x", encoder=tmp_path / "encoder")
    network, batches = stopped.value.args
    assert (network.rpn.pre_nms_top_n(), network.rpn.post_nms_top_n()) == (2000, 1000)
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    assert norms and not any(norm.training or norm.weight.requires_grad for norm in norms)
    extents = [batches.prepare(np.arange(2), epoch)()[1] for epoch in range(12)]
    assert set(torch.cat(extents)[:, 0].tolist()) == {640, 672, 704, 736, 768, 800}


def read(tmp_path, content, **flags):
    (tmp_path / "mine.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return FitSettings.from_layers(pinned_settings("fit", FitSettings, tmp_path / "mine.toml", flags))


def test_a_recipe_as_windows_saves_it_and_flags_over_it(tmp_path):
    settings = read(tmp_path, "\ufeffbatch-size = 7\r\nlr = 1\r\nepochs = 3\r\ndrops = [0.5]\r\n", epochs=9, seed=None)
    assert (settings.batch_size, settings.lr, settings.epochs, settings.drops) == (7, 1.0, 9, (0.5,))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch = 3", "mine.toml: There is no setting 'epoch'. Did you mean 'epochs'"),
        ('epochs = "3"', "a whole number"),
        ("epochs = true", "a whole number"),
        ("lr = nan", "a number"),
        ("momentum = 2", "between 0 and 1"),
        ("drops = 0.5", "a list"),
        ('optimiser = "lion"', "Choose from: sgd, adam, adamw, lars"),
        ("head = linear", "not valid TOML"),
        ('command = "pretrain"', "a recipe for `pretrain`"),
        ("", "no settings"),
        ("format = 2", "Upgrade regraft"),
        ("epochs = 3".encode("utf-16"), "not UTF-8"),
        ("#" * 1_000_001, "the limit is 1,000,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faulty_recipes(tmp_path, content, message):
    with pytest.raises(RegraftError, match=message):
        read(tmp_path, content)


@examples(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([each.name for each in fields(FitSettings)]), TOML_VALUES)
def test_any_value_is_taken_as_written_or_refused_by_name(tmp_path_factory, name, value):
    written = tomllib.loads(text := f"{name} = {value}")[name]
    try:
        taken = getattr(read(tmp_path_factory.getbasetemp(), text), name)
    except RegraftError as error:
        assert "mine.toml" in str(error)
    else:
        written = str(written) if name == "normal" else written  # a class may be named by a number
        assert taken == (tuple(written) if isinstance(written, list) else written)
