"""What `fit` and `diagnose` state is not flattered, and what could mislead is said."""

import csv
import shutil

import numpy as np
import pytest
import torch
from helpers import SMALL_PROJECTOR, TINY, assert_same_weights, save, striped_set, write_classes
from PIL import Image
from scipy.stats import binomtest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct
from typer.testing import CliRunner

import regraft
from regraft.cli import app
from regraft.core.recipes import pinned_settings, shipped_recipes
from regraft.core.settings import FitSettings, PretrainSettings
from regraft.core.unused_settings import warn_of_unused_settings
from regraft.research.pretraining import resolved_settings
from regraft.tasks.statistics.intervals import effective_count
from regraft.tasks.whole_image.label_noise import mislabel_probabilities
from regraft.tasks.whole_image.learners.table import learner_for
from regraft.tasks.whole_image.out_of_distribution import OutOfDistributionDetector

PIXELS = {"cut": "pixels", "size": 8}


def blotches(count, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 12, 12, 3), np.uint8)
    return [Image.fromarray(each).resize((96, 96)) for each in coarse]


def test_diagnose_states_chance_for_arbitrary_labels_on_resized_copies(model_folder):
    originals = blotches(40)
    images, labels = [*originals, *(each.resize((64, 64)) for each in originals)], [0, 1] * 40
    assert max(stage.accuracy for stage in regraft.diagnose(model_folder, images, labels).ranking) < 0.8


def test_copies_do_not_narrow_the_interval():
    images, labels = blotches(30), [0, 1] * 15
    alone, copied = regraft.fit(images, labels, **PIXELS), regraft.fit(images * 5, labels * 5, **PIXELS)
    assert np.diff(copied.validation.interval) == pytest.approx(np.diff(alone.validation.interval), abs=0.03)
    assert effective_count(np.array([0, 0, 0, 1])) == pytest.approx(4**2 / (3**2 + 1**2))


def test_a_cross_validated_interval_is_a_quarter_wider_than_wilsons():
    scores = regraft.fit(blotches(30), [0, 1] * 15, **PIXELS).validation
    low, high = binomtest(round(30 * scores.accuracy), 30).proportion_ci(method="wilson")
    assert scores.interval[1] - scores.interval[0] == pytest.approx(1.25 * (high - low))


@pytest.mark.parametrize("settings", [{}, {"head": "finetune", "epochs": 1}], ids=["joined", "finetune"])
def test_a_validation_split_changes_no_weight_temperature_or_threshold(photos, tmp_path, settings):
    shutil.copytree(photos / "train", tmp_path / "data" / "train")
    write_classes(tmp_path / "data" / "val", 3, seed=5)
    regraft.fit(tmp_path / "data", out=tmp_path / "with", **TINY, **settings)
    regraft.fit(tmp_path / "data" / "train", out=tmp_path / "without", **TINY, **settings)
    assert_same_weights(tmp_path / "with", tmp_path / "without")


def test_a_missed_rare_class_leads_the_output_and_is_not_called_mislabelled(tmp_path):
    for number, image in enumerate(blotches(70)):
        save(tmp_path / "parts" / ("good" if number < 60 else "defect") / f"{number}.png", image)
    words = ["fit", tmp_path / "parts", "--cut", "pixels", "--size", 8, "--out", tmp_path / "model"]
    printed = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout
    assert "balanced accuracy" in printed.splitlines()[0].lower()
    assert "mostly misses: defect" in printed
    assert "commonest answer, 'good', would get 85.7%" in printed
    with (tmp_path / "model" / "doubts.csv").open(encoding="utf-8-sig") as file:
        assert sum(row["label"] == "defect" for row in csv.DictReader(file)) < 5


def test_a_head_that_often_errs_blames_itself_and_one_that_seldom_does_blames_the_labels():
    labels = torch.arange(300) % 3
    given = torch.cat([(labels[:10] + 1) % 3, labels[10:]])
    weak, strong = (margin * torch.eye(3)[labels] + torch.randn(300, 3) for margin in (0.7, 8))
    assert (mislabel_probabilities(weak, labels) > 0.5).float().mean() < 0.05
    assert (mislabel_probabilities(strong, given) > 0.5).nonzero().ravel().tolist() == list(range(10))


def test_a_few_labels_among_many_images_draw_a_warning_and_a_check(tmp_path, model_folder, caplog):
    files = [save(tmp_path / "all" / f"{number}.png", image) for number, image in enumerate(blotches(20))]
    (tmp_path / "picks.csv").write_text("file,label\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(8)))
    model = regraft.fit(tmp_path / "all", tmp_path / "picks.csv", **TINY)
    assert "Only 8 of the 20 images have a label" in caplog.text
    assert set(regraft.suggest(tmp_path / "all", 20, model=model, random=True)) == set(map(str, files[8:]))


def test_a_foreign_pool_is_left_out(tmp_path, caplog):
    regraft.fit(*striped_set(8), unlabelled=blotches(40), out=tmp_path / "with", **TINY)
    regraft.fit(*striped_set(8), out=tmp_path / "without", **TINY)
    assert "most of them are unlike the labelled ones" in caplog.text
    assert_same_weights(tmp_path / "with", tmp_path / "without")


def test_unlabelled_images_are_used_beside_a_thousand_labels(capsys):
    images = np.random.default_rng(0).integers(0, 256, (1030, 8, 8, 3), np.uint8)
    regraft.fit(images[:1000], np.arange(1000) % 10, unlabelled=images[1000:], **PIXELS)
    assert "of 30 unlabelled images" in capsys.readouterr().err


def test_novelty_is_a_gaussian_processes_variance_also_with_a_group_left_out():
    embeddings, groups = torch.nn.functional.normalize(torch.randn(20, 30), dim=1), np.arange(20) // 2
    process = GaussianProcessRegressor(DotProduct(0, "fixed"), alpha=0.1).fit(embeddings[2:].double(), np.zeros(18))
    expected = process.predict(embeddings[:2].double(), return_std=True)[1] ** 2
    np.testing.assert_allclose(OutOfDistributionDetector.fitted(embeddings[2:]).novelty(embeddings[:2]), expected, 1e-4)
    held_out = OutOfDistributionDetector.fitted(embeddings).held_out_novelty(embeddings, groups, groups)
    np.testing.assert_allclose(held_out[:2], expected, 1e-4)


def test_a_setting_without_effect_is_named(tmp_path, caplog):
    regraft.fit(*striped_set(2), epochs=3, drop_path=0.2, **TINY)
    assert "no use for drop_path, epochs. Leave" in caplog.text  # the encoder and the size do count
    regraft.pretrain(*striped_set(2), out=tmp_path, epochs=1, queue_size=8, **TINY, **SMALL_PROJECTOR)
    assert "no use for queue_size" in caplog.text


@pytest.mark.parametrize("name", sorted(set(shipped_recipes()) - {"mask-rcnn-1x"}))
def test_a_shipped_recipe_sets_nothing_in_vain(name, caplog):
    try:
        pinned = pinned_settings("fit", FitSettings, name, {})
        settings = learner_for(pinned)[1]
    except regraft.RegraftError:
        pinned = pinned_settings("pretrain", PretrainSettings, name, {})
        settings = resolved_settings(pinned)
    warn_of_unused_settings(settings, pinned)
    assert not caplog.messages
