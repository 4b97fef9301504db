import json
import shutil
import signal
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    TINY_FLAGS,
    assert_same_weights,
    measured_set,
    opened,
    striped_set,
    tagged_set,
    write_classes,
)
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.core.budget import Budget, latency_in
from regraft.core.keywords import DistillKeywords
from regraft.core.settings import DistillSettings
from regraft.pipeline import comparison, distill
from regraft.tasks.whole_image.distilling import distillation
from regraft.tasks.whole_image.distilling import student as grafting
from regraft.train.distillation import FeatureDistillation, principal_components

QUICK = TINY | {"epochs": 1, "cached_views": 0, "seed": 1}


@pytest.fixture(scope="module")
def teacher(model_folder):
    return regraft.load(model_folder, device="cpu")


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("more"), 8, seed=2)


@pytest.fixture
def without_page(monkeypatch):
    """Its chart, and the timing of both models, take longer than these runs."""
    monkeypatch.setattr(distill, "write_distill_page", lambda *arguments, **keywords: None)
    monkeypatch.setattr(comparison, "seconds_on_one_core", lambda *arguments: 1.0)


def spied(monkeypatch, module, name):
    """Return a list that receives the arguments and the result of each call."""
    calls, function = [], getattr(module, name)

    def spy(*arguments, **keywords):
        calls.append((arguments, function(*arguments, **keywords)))
        return calls[-1][1]

    monkeypatch.setattr(module, name, spy)
    return calls


def test_the_command_writes_an_ordinary_model_and_compares_it(model_folder, photos, more, tmp_path):
    test = shutil.copytree(photos / "test", tmp_path / "test")
    words = [model_folder, photos / "train", "--unlabelled", more, "--test", test, "--out", tmp_path / "small"]
    result = CliRunner().invoke(
        app, ["distill", *map(str, words), *TINY_FLAGS, "--epochs", "1", "--seed", "1", "--json"]
    )
    stated = json.loads(result.stdout)
    theirs, ours = (regraft.predict(folder, test) for folder in (model_folder, tmp_path / "small"))
    assert stated["agreement"] == np.mean([a.label == b.label for a, b in zip(theirs, ours, strict=True)]) > 0.8
    assert stated["test"]["accuracy"] == regraft.evaluate(tmp_path / "small", test).accuracy
    assert stated["teacher"]["scores"]["accuracy"] == regraft.evaluate(model_folder, test).accuracy
    assert stated["student"]["megabytes"] == pytest.approx(
        (tmp_path / "small/model.safetensors").stat().st_size / 1e6, 0.01
    )
    assert np.mean([row.unfamiliar for row in ours]) < 0.3
    assert regraft.predict(tmp_path / "small", np.full((1, 32, 32, 3), (255, 0, 0), np.uint8))[0].unfamiliar
    page = (tmp_path / "small" / "report.html").read_text()
    assert all(words in page for words in ("Side by side", "18 test images", " ms", " MB", "--portable"))


def test_no_label_reaches_the_score_of_its_own_image(monkeypatch):
    """With another label on one image, the teacher's answers change, but not that image's out-of-fold scores."""
    solved, grafted = spied(monkeypatch, grafting, "solve_head"), spied(monkeypatch, distillation, "graft_head")
    images, labels = striped_set(4)
    regraft.distill(regraft.fit(images, labels, **TINY), images, labels, unlabelled=striped_set(16, 1)[0], **QUICK)
    context, transfer, teacher = grafted[0][0]
    assert len(transfer.held_out) == 12 and len(transfer.store) == 48
    assert not {bytes(each) for each in transfer.store.digests} & {bytes(each) for each in context.train.digests}

    flipped = replace(context)
    flipped.probe.targets[0] = flipped.probe.targets[0].roll(1)
    answers = transfer.outputs | {"probabilities": np.roll(transfer.outputs["probabilities"], 1, axis=1)}
    grafting.graft_head(flipped, replace(transfer, outputs=answers), teacher)
    before, after = (sum(scores for _, scores in calls) for calls in (solved[:3], solved[3:]))
    torch.testing.assert_close(after[0], before[0], atol=1e-4, rtol=0)
    assert (after - before).abs().max() > 0.01


def test_labels_that_mean_nothing_are_stated_to_be_unlearnable():
    images = np.random.default_rng(0).integers(0, 256, (120, 32, 32, 3), np.uint8)
    labels = np.arange(120) % 2
    teacher = regraft.fit(images, labels, **TINY)
    assert regraft.evaluate(teacher, images, labels).accuracy > 0.7
    student = regraft.distill(teacher, images, labels, holdout=0.5, **QUICK)
    assert student.validation.images == 60
    assert student.validation.interval[0] < 0.5
    assert student.probabilities(images[:20]).max() < 0.75


def test_the_head_and_its_folds_are_those_of_scikit_learn(teacher, photos, more, monkeypatch):
    solve, checked = grafting.solve_head, []

    def compared(head, stages, probe, folds, teachers):
        out_of_fold, features = solve(head, stages, probe, folds, teachers), head.embed(stages).double().numpy()

        def answers_of(answers, without=()):
            rows, targets = np.setdiff1d(np.arange(len(features)), without), torch.cat([probe.targets, answers]).numpy()
            return Ridge(alpha=0.1).fit(features[rows], targets[rows]).predict(features)

        np.testing.assert_allclose(head(stages), answers_of(teachers[0]), atol=1e-4)
        for rows, answers in zip(folds, teachers[1:], strict=True):
            np.testing.assert_allclose(out_of_fold[rows], answers_of(answers, rows)[rows], atol=1e-4)
            checked.extend(rows)
        return out_of_fold

    monkeypatch.setattr(grafting, "solve_head", compared)
    assert regraft.distill(teacher, photos / "train", unlabelled=more, **QUICK).validation.images == len(checked)


@pytest.mark.parametrize("labelled", [tagged_set, measured_set])
def test_tags_and_numbers(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "curves", lambda histories: [])
    monkeypatch.setattr(comparison, "seconds_on_one_core", lambda *arguments: 1.0)
    data, test = labelled(40), labelled(20, seed=1)
    teacher = regraft.fit(*data, **TINY)
    monkeypatch.setattr(
        type(teacher.task_definition),
        "agreement",
        lambda self, first, second: np.arange(len(first["value" if "value" in first else "present"])) > 1,
    )
    regraft.distill(teacher, *data, unlabelled=labelled(24, seed=2)[0], out=tmp_path, **QUICK)
    student = regraft.load(tmp_path)
    scores = regraft.evaluate(student, *test)
    assert (student.task, student.classes) == (teacher.task, teacher.classes)
    assert (scores.r2 if student.task == "regression" else scores.mean_average_precision) > 0.8
    assert (tmp_path / "report.html").read_text().count('<span title="Student: ') == 2


def test_teacher_and_student_see_the_same_crops(teacher, photos, monkeypatch):
    made = spied(monkeypatch, distillation, "transfer_set")
    regraft.distill(teacher, photos / "train", **QUICK | {"cached_views": 2})
    transfer = made[0][1]
    assert transfer.counts == (36, 0, 60)
    assert len(np.unique(transfer.store.digests, axis=0)) == 90
    np.testing.assert_allclose(
        teacher.probabilities(transfer.store.pixels), transfer.outputs["probabilities"], atol=1e-4
    )


def test_a_teacher_that_was_trained_on_the_labels_leaves_the_accuracy_unstated(photos, tmp_path, caplog):
    teacher = regraft.fit(photos / "train", head="finetune", epochs=1, **TINY)
    student = regraft.distill(teacher, photos / "train", **QUICK)
    assert (student.validation, student.out_of_fold) == (None, [])
    assert "give --test" in caplog.text
    assert regraft.distill(teacher, photos / "train", test=photos / "test", **QUICK).test.images == 18
    student.save(tmp_path / "student")  # whose encoder has learnt those labels at second hand
    assert regraft.distill(tmp_path / "student", photos / "train", **QUICK).validation is None


def test_a_threshold_is_the_students_own(photos, more):
    teacher = regraft.fit(photos / "train", normal="down", recall=0.8, **TINY)
    student = regraft.distill(teacher, photos / "train", unlabelled=more, test=photos / "test", **QUICK)
    assert student.operating_point.threshold != teacher.operating_point.threshold
    assert student.test.recall > 0.7
    with pytest.raises(RegraftError, match="keep holdout above 0"):
        regraft.distill(teacher, photos / "test", holdout=0, **QUICK)
    tuned = regraft.fit(photos / "train", normal="down", recall=0.8, head="finetune", epochs=1, **TINY)
    with pytest.raises(RegraftError, match="no image is left to set a student's threshold"):
        regraft.distill(tuned, photos / "train", **QUICK)


def test_the_figure_holds_for_a_teacher_of_other_labels_or_of_fewer(teacher, capsys):
    (images, labels), (new, truth), names = striped_set(8, seed=3), striped_set(10, seed=4), np.array(teacher.classes)
    regraft.distill(teacher, images, names[labels], **QUICK)
    assert "has not learnt all" not in capsys.readouterr().err
    student = regraft.distill(teacher, images, names[labels - 1], unlabelled=striped_set(20, seed=5)[0], **QUICK)
    assert student.validation.accuracy == pytest.approx(regraft.evaluate(student, new, names[truth - 1]).accuracy, 0.15)
    capsys.readouterr()
    regraft.distill(regraft.fit(images[::2], labels[::2], **TINY), images, labels, **QUICK)
    assert "has not learnt all" in capsys.readouterr().err


def test_a_stopped_run_resumes_to_the_same_student(teacher, photos, more, tmp_path, monkeypatch, without_page):
    def run(name, model=teacher, **changes):
        settings = QUICK | {"epochs": 2, "cached_views": 1, "checkpoint_seconds": 1e9} | changes
        regraft.distill(model, photos / "test", unlabelled=more, out=tmp_path / name, **settings)

    run("whole")
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(
            FeatureDistillation, "after_step", lambda self, done: done > 0.3 and signal.raise_signal(signal.SIGINT)
        )
        run("stopped")
    with pytest.raises(RegraftError, match="--resume"):
        regraft.load(tmp_path / "stopped")
    with pytest.raises(RegraftError, match="the teacher changed"):
        run("stopped", regraft.fit(photos / "test", **TINY), resume=True)
    run("stopped", resume=True)
    assert_same_weights(tmp_path / "whole", tmp_path / "stopped")


def test_without_time_left_it_uses_the_fewest_images_that_will_do(
    teacher, photos, more, tmp_path, monkeypatch, caplog, without_page
):
    monkeypatch.setattr(Budget, "left", -1.0)
    settings = TINY | {"unlabelled": more, "time": "1m", "out": tmp_path}
    monkeypatch.setattr(type(teacher), "chunk_size", 12)
    assert regraft.distill(teacher, photos / "train", **settings).validation.images == 3
    assert "only 9 of 36 labelled images" in caplog.text and "only 0 of 24 unlabelled" in caplog.text
    first = (tmp_path / "model.safetensors").read_bytes()
    monkeypatch.setattr(Budget, "left", 1e6)
    regraft.distill(teacher, photos / "train", resume=True, **settings)  # it keeps to its plan
    assert (tmp_path / "model.safetensors").read_bytes() == first


@pytest.mark.parametrize(
    ("pinned", "chosen"),
    [
        ({"latency": "30ms"}, ("mobilenetv3_large_100.ra_in1k", 224)),
        ({"latency": "120ms"}, ("facebook/dinov2-small", 168)),
        ({"latency": "9ms"}, ("mobilenetv3_large_100.ra_in1k", 192)),
        ({"latency": "2ms"}, ("mobilenetv3_large_100.ra_in1k", 96)),
        ({"latency": "1s", "size": 128}, ("mobilenetv3_large_100.ra_in1k", 128)),
        ({"latency": "1s", "encoder": "resnet18"}, ("resnet18", 224)),
        ({}, ("mobilenetv3_large_100.ra_in1k", 192)),
    ],
)
def test_the_best_student_that_meets_the_latency_is_chosen(teacher, monkeypatch, pinned, chosen):
    monkeypatch.setattr(teacher.network, "size", 224)
    monkeypatch.setattr(distillation, "open_encoder", lambda settings: opened("resnet10-narrow", scratch=True, size=32))
    job = SimpleNamespace(settings=DistillSettings.from_layers(pinned), pinned=pinned)

    def timed(choice):
        return choice._replace(seconds=(0.2 if "dino" in choice.encoder else 0.01) * (choice.size / 224) ** 2)

    assert distillation.WholeImageDistillation(job, teacher).choose(timed)[:2] == chosen


def test_a_latency_that_none_meets_is_refused_with_the_measured_one(teacher, photos, tmp_path, without_page):
    with pytest.raises(
        RegraftError, match=r"No student meets a latency of 0\.001 ms.*needs [\d.]+ ms. Raise --latency"
    ):
        regraft.distill(teacher, photos / "test", latency="0.001ms", out=tmp_path, **QUICK)
    regraft.distill(teacher, photos / "test", latency="10s", out=tmp_path, **QUICK)
    assert 0 < json.loads((tmp_path / "plan.json").read_text())["student"]["seconds"] < 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"latency": "10"}, "such as 10ms"),
        ({"cut": "layer9"}, "layer9"),
        ({"freeze": "pooled"}, "nothing to train"),
        ({"projector": "deep"}, "mlp"),
        ({"head": "linear"}, "head"),
    ],
)
def test_bad_settings_leave_the_folder_free(teacher, photos, tmp_path, changes, message):
    with pytest.raises(RegraftError, match=message):
        regraft.distill(teacher, photos / "test", out=tmp_path / "small", **QUICK | changes)
    assert not list(tmp_path.iterdir())


def test_unsuitable_models_and_data_are_refused(teacher, model_folder, photos, tmp_path):
    with pytest.raises(RegraftError, match="does not know: dots"):
        regraft.distill(teacher, write_classes(tmp_path / "other", 2, classes=("across", "dots")), **QUICK)
    with pytest.raises(RegraftError, match="that the model was fitted to"):
        regraft.distill(teacher, photos / "test" / "down", **QUICK)
    with pytest.raises(RegraftError, match="too few labelled images"):
        regraft.distill(teacher, write_classes(tmp_path / "few", 1), **QUICK)
    with pytest.raises(RegraftError, match="would be lost"):
        regraft.distill(model_folder, photos / "test", out=model_folder, overwrite=True, **QUICK)
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "format-1-detector-study.zip", tmp_path)
    with pytest.raises(RegraftError, match="detector cannot be distilled"):
        regraft.distill(tmp_path / "detector", photos / "test", **QUICK)


def test_the_targets_are_principal_components():
    embeddings = torch.randn(40, 12) @ torch.randn(12, 12)
    spreads = embeddings.std(dim=0, correction=0)
    expected = PCA(3).fit_transform((embeddings / (spreads + 0.01 * spreads.mean())).numpy())
    np.testing.assert_allclose(principal_components(embeddings, 3).abs(), abs(expected), atol=1e-3)


@pytest.mark.parametrize("projector", ["none", "linear", "mlp"])
def test_the_loss_falls_with_every_projector(projector):
    encoder = opened("resnet10-narrow", scratch=True, size=16)
    objective = FeatureDistillation(encoder, torch.randn(8, 20), projector=projector, mixup=0, is_pretrained=False)
    optimiser, images, losses = torch.optim.Adam(objective.parameters(), fused=True), torch.rand(8, 3, 16, 16), []
    for _ in range(6):
        optimiser.zero_grad()
        losses.append(objective([images], torch.arange(8)))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.7 * losses[0]


def test_settings_are_typed_and_described():
    names = {field.name for field in fields(DistillSettings)}
    assert DistillKeywords.__annotations__.keys() == names
    manual = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("settings.md", "distilling.md"))
    assert not [name for name in names if f"`{name}`" not in manual]
    assert (latency_in("2.5 MS"), latency_in("0.1s"), latency_in(0.01)) == (0.0025, 0.1, 0.01)
