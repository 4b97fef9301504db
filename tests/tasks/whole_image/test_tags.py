"""Several labels for each image."""

import csv

import numpy as np
import pytest
import torch
from helpers import TAGS, TINY, tagged_set, write_labelled
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import regraft
from regraft import RegraftError
from regraft.networks.pooling import pool
from regraft.tasks.entry import LabelledData
from regraft.tasks.whole_image.multilabel import Multilabel, TagCalibration
from regraft.tasks.whole_image.thresholds import best_f1


@pytest.fixture(scope="module")
def tagger():
    return regraft.fit(*tagged_set(60), precision="float32", **TINY)


def tags_read(folder, text):
    write_labelled(folder, *tagged_set(3))
    (folder / "labels.csv").write_text(text, encoding="utf-8")
    images = Multilabel.entry.labels.for_training(Multilabel.entry.read(LabelledData(folder))["train"])
    return [Multilabel(()).label_value(cell) for cell in images.class_names()]


@pytest.mark.parametrize(
    "text",
    [
        "file,labels\n0.png,a;b\n1.png,b\n2.png,\n",
        "file,labels\n0.png, b ; a;\n1.png,b;b\n2.png,\n",
        "file,tags\n0.png,a|b\n1.png,b\n2.png,\n",
        "file,tags\n0.png,a b\n1.png,b\n2.png,\n",
        'file,tags\n0.png,"a, b"\n1.png,b\n2.png,\n',
        "file,tags\n0.png,\"['a', 'b']\"\n1.png,['b']\n2.png,[]\n",
        "file,a,b\n0.png,1,1\n1.png,0,1\n2.png,0,0\n",
        "file,label\n0.png,a\n0.png,b\n1.png,b\n2.png,\n",
    ],
)
def test_tags_read_alike_however_they_are_written(tmp_path, text):
    assert tags_read(tmp_path, text) == [["a", "b"], ["b"], []]


def test_a_tag_keeps_its_spaces_beside_a_separator(tmp_path):
    assert tags_read(tmp_path, "file,tags\n0.png,sea lion;fish\n1.png,sea lion\n2.png,fish\n")[1] == ["sea lion"]


def test_a_table_without_any_tag_is_refused(tmp_path):
    with pytest.raises(RegraftError, match=r"has a tag|no labelled images"):
        tags_read(tmp_path, "file,tags\n0.png,[]\n1.png,[]\n2.png,[]\n")


def test_lists_are_tags_unasked_and_are_learnt(tagger):
    images, truth = tagged_set(30, seed=1)
    assert (tagger.task, set(tagger.classes)) == ("multilabel", set(TAGS))
    assert [] in truth
    assert np.mean([set(row.labels) == set(own) for row, own in zip(tagger.predict(images), truth, strict=True)]) > 0.9


def test_the_metrics_are_scikit_learns(tagger):
    images, truth = tagged_set(40, seed=2)[0], tagged_set(20, seed=2)[1] + tagged_set(20, seed=3)[1]  # partly wrong
    scores, binary = regraft.evaluate(tagger, images, truth), MultiLabelBinarizer(classes=tagger.classes).fit_transform
    wanted, given = binary(truth), binary(row.labels for row in tagger.predict(images))
    ranking = metrics.average_precision_score(wanted, tagger.probabilities(images))
    assert scores.mean_average_precision == pytest.approx(ranking)
    assert scores.interval[0] < ranking < scores.interval[1] < 1
    assert scores.micro_f1 == pytest.approx(metrics.f1_score(wanted, given, average="micro"))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(wanted, given, average="macro"))
    recalls = [scores.per_class[tag]["recall"] for tag in tagger.classes]
    assert recalls == pytest.approx(metrics.recall_score(wanted, given, average=None))


def test_a_tag_that_the_model_lacks_counts_as_never_found(tagger, caplog):
    images, truth = tagged_set(10, seed=1)
    scores = regraft.evaluate(tagger, images, [[*own, "new"] for own in truth])
    assert (scores.unknown_classes, scores.per_class["new"]["recall"]) == (("new",), 0)
    assert "does not know the tags new" in caplog.text


def test_predictions_read_back_as_labels(tagger, tmp_path):
    folder = write_labelled(tmp_path / "photos", *tagged_set(12, seed=4))
    regraft.predict(tagger, folder, out=tmp_path / "rows.csv", probabilities=True)
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig") as file:
        assert {f"p_{tag}" for tag in TAGS} <= set(next(csv.reader(file)))
    assert regraft.evaluate(tagger, folder, tmp_path / "rows.csv").micro_f1 == 1


def test_the_best_f1_is_that_of_scikit_learns_curve():
    scores, truth = torch.rand(50, 1), torch.rand(50, 1) < 0.3
    precision, recall, _ = metrics.precision_recall_curve(truth, scores)
    expected = (2 * precision * recall / (precision + recall).clip(min=1e-9)).max()
    assert best_f1(scores, truth.float()).item() == pytest.approx(expected, abs=1e-5)


def test_a_tagger_also_reads_how_much_each_feature_varies_over_the_picture(tagger):
    assert "layer1:spread" in tagger.network.branches[0].stages
    assert pool(torch.tensor([[[[1.0, 1], [5, 5]]]]), "mean", "layer1:spread").item() == pytest.approx(2)


def test_a_rare_tag_is_still_given():
    """A ridge head's scores for a rare tag all lie below one half."""
    truth = torch.stack([torch.arange(200) < 100, torch.arange(200) % 25 == 0], dim=1).float()
    scores = truth * torch.tensor([0.9, 0.35]) + 0.05 * torch.randn(200, 2)
    calibration = TagCalibration(2)
    calibration.fit(scores, truth)
    assert metrics.f1_score(truth[:, 1], calibration(scores)["present"][:, 1]) > 0.8
