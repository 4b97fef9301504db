"""`update` gives the model that one `fit` on all the images would, without the old ones."""

import json
import os
import pickle
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import CLASSES, ROOT, TINY, inspected_set, measured_set, save, striped_set, tagged_set, write_parts
from PIL import Image
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.core import limits
from regraft.tasks.whole_image.learners.ridge import NamePrior
from regraft.tasks.whole_image.search import loop
from regraft.tasks.whole_image.search.proposal import Proposal
from regraft.tasks.whole_image.search.proposals import adaptation

pytestmark = pytest.mark.usefixtures("without_charts")


def noisy_set(each, seed=0):
    """Stripes under so much noise that some are missed, and the figures tell two models apart."""
    images, labels = striped_set(each, seed)
    noise = np.random.default_rng(seed).normal(0, 150, images.shape)
    return (images + noise).clip(0, 255).astype(np.uint8), [CLASSES[label] for label in labels]


def assert_same_model(first, second):
    assert first.classes == second.classes
    images = torch.from_numpy(noisy_set(4, seed=9)[0]).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        torch.testing.assert_close(first.network(images), second.network(images), atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(*(own.network.ood_detector.furthest for own in (first, second)), atol=1e-4, rtol=0)
    assert str(first.validation) == str(second.validation)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def noisy():
    images, labels = noisy_set(12)
    return images, labels, regraft.fit(images, labels, precision="float32", **TINY)


@pytest.mark.parametrize(
    ("task", "make"),
    [("classification", noisy_set), ("multilabel", tagged_set), ("regression", measured_set)],
    ids=["classes", "tags", "numbers"],
)
def test_updates_in_a_row_give_the_model_of_one_fit(task, make, tmp_path):
    images, labels = make(12 if task == "classification" else 36)  # the last class comes only with the updates
    regraft.fit(images[:20], labels[:20], task=task, out=tmp_path / "first", **TINY)
    second = regraft.update(tmp_path / "first", images[20:35], labels[20:35])
    third = regraft.update(second, images[35:], labels[35:])
    assert_same_model(third, regraft.fit(images, labels, task=task, **TINY))
    assert (second.changes.added, third.changes.added) == (15, 1)
    assert second.changes.new_classes == (("down",) if task == "classification" else ())


def test_a_correction_is_known_by_its_content_and_keeps_its_group(noisy):
    images, labels, _ = noisy
    groups, wrong = np.arange(36) // 2, ["down", *labels[1:]]
    model = regraft.fit(images, wrong, groups=groups, **TINY)
    updated = regraft.update(model, images[:2], labels[:2])
    assert_same_model(updated, regraft.fit(images, labels, groups=groups, **TINY))
    changes = updated.changes
    assert (changes.corrections, changes.known, changes.added) == ((("#0", "down", "across"),), 1, 0)
    assert changes.before.images == changes.after.images == 35
    with pytest.raises(RegraftError, match="name it with --group-column"):
        regraft.update(model, *noisy_set(1, seed=1))
    assert regraft.update(model, *noisy_set(1, seed=1), groups=[0, 6, 12]).validation.images == 39


def scenery(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((96, 96), Image.Resampling.BICUBIC)


def test_copies_of_old_images_correct_them_and_never_score_them(tmp_path):
    """The labels say nothing of the pictures, so only a copy in another fold could give one away."""
    for number in range(24):
        save(tmp_path / "old" / "ab"[number % 2] / f"{number}.png", scenery(number))
        save(tmp_path / "new" / "ab"[(number + (number == 0)) % 2] / f"{number}.jpg", scenery(number).resize((80, 80)))
        save(tmp_path / "test" / "ab"[number % 2] / f"{number}.jpg", scenery(number + 20), quality=95)
    regraft.fit(tmp_path / "old", out=tmp_path / "model", **TINY)
    shutil.rmtree(tmp_path / "old")
    for number in (21, 22, 23):  # these test images have copies only among the old ones
        next(tmp_path.glob(f"new/*/{number}.jpg")).unlink()
    updated = regraft.update(tmp_path / "model", tmp_path / "new", test=tmp_path / "test")
    assert updated.changes.corrections == ((str(tmp_path / "old" / "a" / "0.png"), "a", "b"),)
    assert updated.validation.images == 23 + 21
    assert updated.validation.accuracy < 0.75
    assert updated.test.images == 20


@pytest.mark.parametrize("task", ["classification", "anomaly"])
def test_images_are_known_though_another_pillow_rounds_them_differently(task, tmp_path):
    good = sorted(write_parts(tmp_path / "old", 8, 3).glob("good/*.png"))
    model = regraft.fit(tmp_path / "old", task=task, **TINY)

    def rounded(path):
        pixels = np.asarray(Image.open(path))
        return pixels ^ np.random.default_rng(0).integers(0, 2, pixels.shape, np.uint8)

    save(tmp_path / "new" / "defect" / good[0].name, rounded(good[0]))
    save(tmp_path / "new" / "good" / good[1].name, rounded(good[1]))
    save(tmp_path / "new" / "good" / good[2].name, inspected_set(1, 0, seed=5)[0][0])  # only its name is old
    save(tmp_path / "new" / "good" / "another.png", rounded(good[3]))  # it may be another part that looks the same
    changes = regraft.update(model, tmp_path / "new").changes
    assert (len(changes.corrections), changes.known, changes.added) == (1, 1, 2)


def test_old_and_new_images_of_one_group_are_held_out_together():
    """Each part has a colour of its own, which gives its label away to a model that has seen that part."""
    random, parts = np.random.default_rng(0), np.tile(np.arange(20), 2)
    colours = random.integers(40, 215, (20, 1, 1, 3))
    images, labels = (colours[parts] + random.integers(-9, 9, (40, 32, 32, 3))).astype(np.uint8), parts % 2
    model = regraft.fit(images[:20], labels[:20], groups=parts[:20], **TINY)
    together = regraft.update(model, images[20:], labels[20:], groups=parts[20:])
    apart = regraft.update(model, images[20:], labels[20:], groups=parts[20:] + 20)
    assert together.validation.accuracy < apart.validation.accuracy - 0.15
    assert_same_model(together, regraft.fit(images, labels, groups=parts, **TINY))


def test_a_dropped_class_or_tag_is_as_if_it_had_never_been_there(noisy):
    images, labels, _ = noisy
    weights = {"across": 3, "down": 2}
    updated = regraft.update(regraft.fit(images, labels, class_weight=weights, **TINY), drop="Down")
    assert_same_model(updated, regraft.fit(images[:24], labels[:24], class_weight={"across": 3}, **TINY))
    assert (updated.changes.forgotten, len(updated.learnt.images)) == (12, 24)

    images, tags = tagged_set(24)
    updated = regraft.update(regraft.fit(images, tags, **TINY), drop=["red"])
    assert_same_model(updated, regraft.fit(images, [sorted(set(own) - {"red"}) for own in tags], **TINY))


def test_a_threshold_alone_changes_nothing_else(noisy):
    images, labels, model = noisy
    strict = regraft.update(model, normal="across", recall=0.9)
    lenient = regraft.update(strict, false_alarms=0.1)
    assert_same_model(strict, regraft.fit(images, labels, normal="across", recall=0.9, **TINY))
    assert lenient.operating_point.false_alarms <= 0.1 < strict.operating_point.false_alarms
    assert np.array_equal(lenient.probabilities(images), model.probabilities(images))
    assert regraft.update(strict, *noisy_set(1, seed=1)).operating_point.defects == 26


def test_the_command_says_what_changed_and_leaves_the_model_alone(model_folder, photos, tmp_path):
    model, before = shutil.copytree(model_folder, tmp_path / "model"), files_of(model_folder)
    for number, pixels in enumerate(tagged_set(6)[0]):
        save(tmp_path / "new" / "<bars>" / f"{number}.png", pixels)
    printed = run("update", model, tmp_path / "new", "--drop", "down", "--out", tmp_path / "second")
    assert "Forgot down, with 12 images.\nLearnt 6 new images.\nNew to the model: <bars>." in printed
    assert [line.split()[:2] for line in printed.splitlines() if line.startswith("checks")] == [["checks", "12"]]
    assert "&lt;bars&gt;" in (tmp_path / "second" / "report.html").read_text()
    with pytest.raises(RegraftError, match="already holds a run"):
        regraft.update(model, tmp_path / "new", out=model)
    with pytest.raises(RegraftError, match="teaches it"):
        regraft.update(model, photos / "test", drop="down", out=model, overwrite=True)
    assert files_of(model) == before

    facts = json.loads(run("update", model, tmp_path / "new", "--out", model, "--overwrite", "--json"))
    assert facts["classes"] == list(regraft.load(model).classes) == ["<bars>", *CLASSES]
    assert facts["changes"]["before"]["per_class"]["down"]["images"] == 12
    assert regraft.update(model / "model.safetensors", drop="<bars>").classes == CLASSES


def test_what_gives_the_images_away_stays_in_the_run(noisy, model_folder, tmp_path):
    model = noisy[2]
    model.save(tmp_path / "saved")
    assert sorted(files_of(tmp_path / "saved")) == ["config.json", "model.safetensors"]
    assert os.name == "nt" or (model_folder / "learnt.npz").stat().st_mode & 0o077 == 0
    shutil.copy(model_folder / "model.safetensors", tmp_path)
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "format-3.zip", tmp_path)
    passed_on = pickle.loads(pickle.dumps(model))
    for other in (passed_on, tmp_path / "saved", tmp_path / "model.safetensors", tmp_path / "thresholded"):
        with pytest.raises(RegraftError, match=r"without the learnt\.npz .* `regraft fit` once more"):
            regraft.update(other, *noisy_set(1), out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_run_keeps_no_more_than_its_limit(noisy, model_folder, tmp_path, monkeypatch, caplog):
    size = (model_folder / "learnt.npz").stat().st_size
    monkeypatch.setattr(limits, "LEARNT_BYTES", replace(limits.LEARNT_BYTES, most=size // 2))
    regraft.fit(*noisy[:2], out=tmp_path, **TINY)
    assert "will not take this model" in caplog.text
    assert not (tmp_path / "learnt.npz").exists()
    with pytest.raises(RegraftError, match="the limit is"):
        regraft.update(model_folder, drop="down")


def test_features_that_are_damaged_or_of_another_model_are_refused(noisy, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    content = (folder / "learnt.npz").read_bytes()
    middle = len(content) // 2
    for damaged in (b"", content[:middle], content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]):
        (folder / "learnt.npz").write_bytes(damaged)
        with pytest.raises(RegraftError, match=r"learnt\.npz is damaged"):
            regraft.update(folder, drop="down")
    (folder / "learnt.npz").write_bytes(content)
    noisy[2].save(folder, overwrite=True)
    with pytest.raises(RegraftError, match="belongs to another model"):
        regraft.update(folder, drop="down")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to update"),
        ({"drop": "dawn"}, "Did you mean 'down'"),
        ({"drop": CLASSES}, "nothing to learn from"),
        ({"drop": CLASSES[1:]}, "at least two are needed"),
        ({"labels": "labels.csv", "drop": "down"}, "Name the folder"),
        (dict(zip(("data", "labels"), measured_set(6), strict=True)), "look like numbers"),
        (dict(zip(("data", "labels"), tagged_set(6), strict=True)), "look like tags"),
    ],
)
def test_mistakes_are_named(noisy, arguments, message):
    with pytest.raises(RegraftError, match=message):
        regraft.update(noisy[2], **arguments)


def test_another_head_names_fit(noisy):
    model = regraft.fit(*noisy[:2], head="patches", **TINY)
    with pytest.raises(RegraftError, match=r"the head patches, .* `regraft fit`"):
        regraft.update(model, drop="down")


def test_unlabelled_images_keep_teaching_until_they_get_a_label():
    (images, labels), (more, truths) = striped_set(4), striped_set(10, seed=1)
    model = regraft.fit(images, labels, unlabelled=more, **TINY)
    pool = (model.learnt.images.labels < 0).sum()
    updated = regraft.update(model, more[::2], truths[::2])
    digests = [item.digest for item in updated.learnt.images.items]
    assert 0 < (updated.learnt.images.labels < 0).sum() < pool
    assert len(set(digests)) == len(digests)
    assert (updated.changes.added, updated.changes.before.images) == (15, 12)


def test_a_searched_models_figure_still_owes_nothing_to_its_choices(tmp_path, monkeypatch):
    """The labels are random, and the one proposal learns by heart all those that it is shown."""

    def by_heart(context, best):
        def run(candidate):
            features = context.features(candidate.branches)
            prior = NamePrior(0, candidate.probe.fit_head(features, penalties=[1e-4])[0])
            prior.head.classifier.bias.zero_()
            probe = replace(candidate.probe, offsets=prior(features)[candidate.probe.rows])
            out_of_fold = probe.fit_head(features, penalties=[0.1])[1].out_of_fold
            return replace(candidate, name_prior=prior, probe=probe, out_of_fold=out_of_fold)

        return Proposal("learning by heart", 0, run)

    monkeypatch.setattr(loop, "TIMED", [by_heart])
    images, labels = np.random.default_rng(0).integers(0, 256, (80, 8, 8, 3), np.uint8), np.arange(60) % 3 + 1
    model = regraft.fit(images[:60], labels, cut="pixels", size=8, time="1h", out=tmp_path)
    same = regraft.update(tmp_path, images[:1], labels[:1])
    assert_same_model(same, model)
    grown = regraft.update(regraft.update(same, images[60:70], [0] * 10), images[70:], [0] * 10)
    assert grown.validation.interval[0] < 1 / 4 < grown.validation.interval[1]


def test_a_network_that_has_learnt_the_old_labels_does_not_score_them(tmp_path, monkeypatch):
    """The labels are random, so all that it can do is to learn them by heart."""
    settings = {"encoder": "test_vit", "scratch": True, "size": 32, "epochs": 1, "lr": 0}
    encoder = regraft.pretrain(*striped_set(2), out=tmp_path / "vit", **settings)
    monkeypatch.setattr(loop, "TIMED", [partial(adaptation.propose, least_gain=-1)])
    monkeypatch.setattr(adaptation, "THOROUGH", adaptation.Plan(0.75, 30))
    images, labels = np.random.default_rng(0).integers(0, 256, (68, 4, 4, 3), np.uint8), np.arange(68) % 2
    model = regraft.fit(images[:64], labels[:64], out=tmp_path / "model", encoder=encoder, time="1h")
    assert len(model.network.branches) == 2
    updated = regraft.update(tmp_path / "model", images[64:], labels[64:])
    assert updated.validation.accuracy < 0.7 < regraft.evaluate(updated, images, labels).accuracy
    assert np.allclose(regraft.update(model, normal=0, recall=0.9).probabilities(images), model.probabilities(images))
