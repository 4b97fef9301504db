import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    TINY,
    assert_same_weights,
    require_default_encoder,
    save,
    striped_set,
    weights_of,
    write_classes,
)
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from strategies import JSON

import regraft
from regraft import RegraftError
from regraft.core.cache import cache_folder
from regraft.core.settings import EncoderSettings
from regraft.data.images.depth import DepthScale
from regraft.features.branch import Branch
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.inference import Inference
from regraft.tasks.whole_image.classification import Classification
from regraft.tasks.whole_image.model import Model, Network, head_on
from regraft.tasks.whole_image.out_of_distribution import OutOfDistributionDetector

TRAINED = {"epochs": 12, "batch_size": 10, "cached_views": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"head": "linear"},
        {"head": "linear", "cut": "layer2"},
        {"head": "joined", "cut": "layer1"},
        {"head": "finetune", **TRAINED},
        {"head": "vit-1/3", "cut": "layer2", **TRAINED},
        {"head": "cvt-2/1", "cut": "layer3", **TRAINED, "cached_views": 0},
        {"head": "cct-2/3x1", **TRAINED},
        {"head": "cct-1/3x2", "cut": "pixels", **TRAINED},
    ],
    ids=lambda settings: f"{settings.get('head')} on {settings.get('cut')}",
)
def test_every_head_learns_and_predicts_the_same_from_a_moved_folder(photos, tmp_path, settings):
    model = regraft.fit(photos, out=tmp_path / "here", **TINY, **settings)
    assert model.classes == CLASSES
    assert model.test.accuracy > 0.8
    assert model.validation.accuracy > 0.8
    loaded = regraft.load((tmp_path / "here").rename(tmp_path / "there"))
    assert (loaded.validation, loaded.cut) == (model.validation, settings.get("cut", model.cut))
    assert loaded.predict(photos / "test") == model.predict(photos / "test")
    assert regraft.evaluate(loaded, photos / "test") == model.test


def test_a_linear_head_on_pixels_sees_where_things_are():
    images = np.random.default_rng(0).integers(0, 50, (20, 8, 8), np.uint8)
    images[:10, :4] += 100
    images[10:, 4:] += 100
    assert regraft.fit(images, ["top"] * 10 + ["bottom"] * 10, cut="pixels").validation.accuracy == 1


@pytest.mark.parametrize(("head", "moving"), [("finetune", {"layer3", "layer4"}), ("cvt-1/2", set())])
@pytest.mark.usefixtures("without_charts")
def test_frozen_weights_and_statistics_do_not_move(photos, tmp_path, head, moving):
    regraft.fit(photos / "train", out=tmp_path, head=head, cut="layer2", epochs=2, cached_views=0, **TINY)
    after = weights_of(tmp_path)
    for key, before in open_encoder(EncoderSettings(**TINY)).net.state_dict().items():
        assert torch.equal(before, after[f"branches.0.encoder.net.{key}"]) != (key.split(".")[0] in moving), key


@pytest.mark.usefixtures("without_charts")
def test_test_images_steer_nothing(photos, model_folder, tmp_path):
    regraft.fit(photos, out=tmp_path, **TINY)
    assert_same_weights(tmp_path, model_folder)


def test_a_validation_split_is_what_gets_reported(photos, tmp_path):
    shutil.copytree(photos / "train", tmp_path / "train")
    model = regraft.fit(write_classes(tmp_path / "valid", 3, seed=5).parent, **TINY)
    scores = regraft.evaluate(model, tmp_path / "valid")
    assert (model.validation.images, model.validation.loss) == (9, pytest.approx(scores.loss, abs=1e-4))


def test_features_are_extracted_once_and_found_by_content(tmp_path, monkeypatch, caplog):
    seen, maps = [], Encoder.maps
    monkeypatch.setattr(Encoder, "maps", lambda self, images, stages: seen.extend(images) or maps(self, images, stages))

    def extracted(data, **settings):
        seen.clear()
        regraft.fit(data, **TINY | {"seed": 77} | settings)
        return len(seen)

    assert extracted(write_classes(tmp_path / "a", 3)) == 9
    save((tmp_path / "a").rename(tmp_path / "b") / "down" / "new.png")
    assert extracted(tmp_path / "b") == 1
    assert extracted(tmp_path / "b", head="linear", cut="layer2") == 0
    assert extracted(tmp_path / "b", seed=78) == 10
    for path in cache_folder().glob("*.features"):
        path.write_bytes(b"damaged" * 99)
    assert [extracted(tmp_path / "b") for _ in range(3)] == [10, 10, 0]
    assert "cannot be used" in caplog.text
    for path in cache_folder().glob("*.features"):
        path.unlink()


def test_a_class_of_one_image_is_trained_on_and_unvalidated(tmp_path, caplog):
    lone = save(write_classes(tmp_path, 5) / "lone" / "1.png")
    model = regraft.fit(tmp_path, **TINY)
    assert model.predict(lone)[0].label == "lone"
    assert (model.validation.images, model.validation.per_class["lone"]["accuracy"]) == (15, None)
    assert "lone. They are trained on, but unvalidated" in caplog.text


@pytest.mark.parametrize("head", ["joined", "finetune"])
def test_one_image_a_class_is_enough_to_fit(tmp_path, head):
    model = regraft.fit(*striped_set(1), out=tmp_path, head=head, **TINY)
    assert model.validation is None
    assert "accuracy of this model is unknown" in (tmp_path / "report.html").read_text()


def test_evaluation_matches_classes_by_name(model_folder, photos, tmp_path):
    shutil.copytree(photos / "test" / "down", tmp_path / "down")
    shutil.copytree(photos / "test" / "across", tmp_path / "aardvark")
    (tmp_path / "down" / "broken.jpg").touch()
    scores = regraft.evaluate(model_folder, tmp_path)
    assert (scores.images, scores.accuracy, scores.unknown_classes, len(scores.skipped)) == (12, 0.5, ("aardvark",), 1)
    shutil.rmtree(tmp_path / "down")
    with pytest.raises(RegraftError, match="shares none"):
        regraft.evaluate(model_folder, tmp_path)


@pytest.mark.hub
def test_images_unlike_the_training_set_are_unfamiliar(photos):
    require_default_encoder()
    model = regraft.fit(photos / "train", size=56)
    noise = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    assert np.mean([row.unfamiliar for row in model.predict(noise)]) > 0.9
    assert np.mean([row.unfamiliar for row in model.predict(striped_set(20, seed=9)[0])]) < 0.2


def test_the_depth_scale_is_saved_with_the_model(tmp_path):
    images, labels = striped_set(6)
    deep = images[..., 0].astype(np.uint16) * 16
    regraft.fit(deep, labels, **TINY).save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["preprocessing"]["depth"]["integers"] == [0, 4095]
    assert [row.label for row in regraft.predict(tmp_path, deep)] == [str(label) for label in labels]


def test_a_classifier_holds_several_branches_and_views(tmp_path):
    small, large = (open_encoder(EncoderSettings(**TINY | {"size": size})) for size in (16, 32))
    branches = [Branch(small, ["layer1", "pooled"], views=["plain", "mirrored"]), Branch(large, ["layer2"])]
    head = head_on(branches, "joined", 3)
    task = Classification(CLASSES)
    first = Network(branches, head, task.new_calibration(), OutOfDistributionDetector(torch.randn(2, head.width)))
    Model(task, first, head="joined", cut="pooled", scale=DepthScale(), inference=Inference.on("cpu")).save(tmp_path)
    second = regraft.load(tmp_path).network
    images = torch.rand(2, 3, 32, 32)
    assert head.width == 32 + 256 + 64
    torch.testing.assert_close(first(images), second(images))
    torch.testing.assert_close(branches[0](images), branches[0](images.flip(3)))


@pytest.mark.usefixtures("without_charts")
def test_nothing_is_overwritten_unasked(photos, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    for out, message in [(tmp_path, "other files"), (tmp_path / "mine.txt" / "model", "not a writable folder")]:
        with pytest.raises(RegraftError, match=message):
            regraft.fit("checked/later", out=out, overwrite=True)
    model = regraft.fit(photos / "train", out=tmp_path / "model", **TINY)
    (tmp_path / "mine.txt").rename(tmp_path / "model" / "mine.txt")
    with pytest.raises(RegraftError, match="--overwrite"):
        regraft.fit(photos / "train", out=tmp_path / "model", **TINY)
    with pytest.raises(RegraftError, match="not empty"):
        model.save(tmp_path / "model")
    with pytest.raises(RegraftError, match="no stage"):
        regraft.fit(photos / "train", out=tmp_path / "model", overwrite=True, cut="layer9", **TINY)
    assert regraft.load(tmp_path / "model").head == "joined"
    regraft.fit(photos / "train", out=tmp_path / "model", overwrite=True, head="linear", **TINY)
    assert regraft.load(tmp_path / "model").head == "linear"
    assert (tmp_path / "model" / "mine.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda old: old.replace(b'"format": 4', b'"format": 5'), "format 5.*Upgrade regraft"),
        ("config.json", lambda old: old[:50], "config.json is damaged"),
        ("config.json", lambda old: old.replace(b'"stages"', b'"stage"'), "config.json is damaged"),
        ("config.json", lambda old: old.replace(b'"resnet10-narrow"', b'"hf-hub:some/one"'), "no architecture"),
        ("model.safetensors", lambda old: old[:-9], "model.safetensors is missing, damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_refused_by_name(model_folder, tmp_path, name, change, message):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(RegraftError, match=message):
        regraft.load(folder)


def places_in(content):
    for key in content if isinstance(content, dict) else range(min(len(content), 1)):
        yield content, key
        if isinstance(content[key], dict | list):
            yield from places_in(content[key])


@examples(max_examples=80, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True), JSON)
def test_any_damage_to_a_config_is_harmless_or_named(model_folder, tmp_path_factory, random, value):
    folder = shutil.copytree(model_folder, tmp_path_factory.getbasetemp() / "damaged", dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    parent, key = random.choice(list(places_in(config)))
    parent[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    try:
        (row,) = regraft.predict(folder, striped_set(1)[0][:1])
    except RegraftError as error:
        assert str(folder) in str(error)
    else:
        assert row.label in map(str, config["classes"])


def test_an_unreadable_image_keeps_its_row(model_folder, photos, tmp_path):
    good = photos / "test" / "down" / "12.png"
    rows = regraft.predict(model_folder, [good, tmp_path / "gone.jpg", good])
    assert rows[0] == rows[2]
    assert rows[1] == replace(
        rows[0],
        file=str(tmp_path / "gone.jpg"),
        label=None,
        confidence=None,
        unfamiliar=None,
        error="the file is missing",
    )


def test_batches_run_side_by_side_give_the_same_rows_and_leave_the_thread_count_alone(model_folder):
    images, _ = striped_set(150)
    alone = regraft.predict(model_folder, images)
    torch.set_num_threads(3)
    try:
        assert regraft.predict(model_folder, images) == alone
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
