import csv
import json
import pickle
import shutil
import threading
from pathlib import Path
from statistics import fmean, stdev
from xml.etree import ElementTree

import numpy as np
import pytest
from filelock import FileLock
from helpers import TINY, assert_same_weights, striped_set, write_classes
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from sharing import run_folder
from strategies import TOML_VALUES
from torchvision import datasets
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.research.studies import schedule
from regraft.research.studies.config import read_study, scales_of, shipped_studies
from regraft.research.studies.data_sets import DataSets
from regraft.research.studies.table import FIGURES
from regraft.research.studies.trials import trials_of

OWN = """
title = "Mine <b>|$x$"
judge = "fit"
report = ["accuracy", "loss"]
published = [["reads", "accuracy"], ["=late", 62.5]]
fit = { head = "linear", holdout = 0, precision = "float32" }

[pretrain]
encoder = "resnet10-narrow"
scratch = true
size = 32
epochs = 1
projector = "none"
precision = "float32"

[grid]
reads = ["early", "=late"]
seed = [0, 1]

[options]
early.fit.cut = "layer1"
"=late".fit.cut = "layer3"
"""


def written(folder, text=OWN):
    (path := folder / "mine.toml").write_text(text)
    return path


@pytest.fixture(scope="module")
def shared_out(tmp_path_factory):
    """One folder for all of pytest's workers, so that an encoder which several studies need is trained once."""
    return run_folder(tmp_path_factory) / "studies"


@pytest.fixture(scope="module")
def own(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    return regraft.study(written(folder), data=photos, out=folder / "out")


@pytest.fixture(autouse=True)
def without_reports_of_pretraining(monkeypatch):
    """Their charts take longer than these runs. The study `own`, which is made before this takes effect, has them."""
    monkeypatch.setattr("regraft.research.pretraining.write_pretrain_page", lambda *arguments, **keywords: None)


@pytest.fixture
def copied(own, tmp_path):
    return shutil.copytree(own.folder.parent, tmp_path / "out")


@pytest.fixture
def pretrained(monkeypatch):
    calls, pretrain = [], schedule.pretrain
    monkeypatch.setattr(schedule, "pretrain", lambda *data, **named: calls.append(pretrain(*data, **named)))
    return calls


@pytest.mark.parametrize("name", shipped_studies())
def test_every_study_runs_at_the_smoke_scale(name, shared_out):
    result = regraft.study(name, scale="smoke", out=shared_out)
    with (result.folder / "table.csv").open() as table:
        assert len(list(csv.DictReader(table))) == len(result.rows) > 0
    for figure in set(read_study(name, "smoke").layout.report) - {"threshold"}:  # which need not exist
        assert any(row[figure] is not None and np.isfinite(row[figure]) for row in result.rows), figure
    assert "Only" not in result.table
    assert ElementTree.parse(result.folder / "figure.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize("name", shipped_studies())
def test_every_scale_reads_and_the_papers_rows_are_in_its_grid(name):
    study = [read_study(name, scale) for scale in scales_of(shipped_studies()[name])][-1]
    for row in study.published:
        stated = {key: str(cell) for key, cell in row.items() if key not in (*FIGURES, "stage", "domain")}
        assert any(stated.items() <= {k: str(v) for k, v in t.labels.items()}.items() for t in study.trials), row


def test_a_users_study_gives_what_the_commands_give(own, photos, tmp_path):
    losses = []
    for seed in (0, 1):
        shape = {"encoder": "resnet10-narrow", "scratch": True, "size": 32, "projector": "none"}
        images = next(
            trials_of(read_study(written(tmp_path), "small").trials[0], DataSets(photos, None, tmp_path, False), None)
        )
        encoder = regraft.pretrain(images.source.images, out=tmp_path / str(seed), epochs=1, seed=seed, **shape)
        model = regraft.fit(photos / "train", encoder=encoder, head="linear", cut="layer3", holdout=0, seed=seed)
        losses.append(regraft.evaluate(model, photos / "test").loss)
    early, late = own.rows
    assert (late["loss"], late["loss_sd"]) == pytest.approx((fmean(losses), stdev(losses)), abs=1e-3)
    assert (late["runs"], late["accuracy_paper"], early["accuracy_paper"]) == (2, 0.625, None)
    assert len(list(own.folder.parent.glob("work/encoders/*"))) == 2


def test_the_smoke_scale_trains_the_same_encoder_without_report_or_checkpoints(own, photos, tmp_path):
    regraft.study(written(tmp_path), scale="smoke", data=photos, out=tmp_path, part="1/2")
    (brief,) = tmp_path.glob("work/encoders/*")
    full = own.folder.parent / "work" / "encoders" / brief.name
    assert_same_weights(brief, full)
    for name in ("report.html", "checkpoints"):
        assert (full / name).exists() and not (brief / name).exists()


def test_names_stay_text_in_the_table_and_the_figure(own):
    assert "'=late," in (own.folder / "table.csv").read_text()
    assert own.table.startswith(r"# Mine \<b\>\|\$x\$")
    assert "Mine <b>|$x$" in ElementTree.parse(own.folder / "figure.svg").getroot().itertext()


def test_a_study_resumes_on_moved_data_and_grows_without_training_again(own, copied, photos, tmp_path, pretrained):
    moved = shutil.copytree(photos, tmp_path / "moved")
    next(copied.glob("work/results/*")).unlink()
    assert regraft.study(written(tmp_path), data=moved, out=copied).table == own.table
    grown = written(tmp_path, OWN.replace('"early", ', '"early", "whole", ') + "whole = {}")
    assert regraft.study(grown, data=moved, out=copied, estimate=True).estimated_seconds > 0
    assert len(regraft.study(grown, data=moved, out=copied).rows) == 3
    assert regraft.study(grown, data=moved, out=copied, estimate=True).estimated_seconds == 0
    assert not pretrained
    with pytest.raises(RegraftError, match="--overwrite"):
        regraft.study(written(tmp_path), data=moved, out=copied)


def test_parts_done_on_two_machines_add_up(own, photos, tmp_path, pretrained):
    for machine in "12":
        part = regraft.study(written(tmp_path), data=photos, out=tmp_path / machine, part=f"{machine}/2")
        assert "Only 2 of 4 trials" in part.table
    shutil.copytree(tmp_path / "2" / "work", tmp_path / "1" / "work", dirs_exist_ok=True)
    assert regraft.study(written(tmp_path), data=photos, out=tmp_path / "1").table == own.table
    assert len(pretrained) == 2


def test_work_that_another_process_holds_is_waited_for(copied, photos, tmp_path, caplog):
    result = next(copied.glob("work/results/*"))
    content = json.loads(result.read_text())
    content["rows"][0]["loss"] = 1000
    result.unlink()
    with FileLock(copied / "work" / "locks" / result.stem):
        other = threading.Timer(1.5, result.write_text, [json.dumps(content)])
        other.start()
        rows = regraft.study(written(tmp_path), data=photos, out=copied).rows
    assert max(row["loss"] for row in rows) > 500


def test_taking_steps_says_whether_any_were_free(copied, photos, tmp_path):
    grid_point = read_study(written(tmp_path), "small").trials[0]
    (trial,) = trials_of(grid_point, DataSets(photos, None, copied / "work", validate=False), None)
    assert not schedule.take_steps(trial, "cpu")
    trial.result_file.unlink()
    with FileLock(copied / "work" / "locks" / trial.result_file.stem):
        assert not schedule.take_steps(trial, "cpu")
    assert schedule.take_steps(trial, "cpu") and trial.result_file.exists()


@pytest.mark.parametrize("validate", [False, True])
def test_unseen_classes_and_scored_images_are_kept_from_training(tmp_path, validate):
    for split, seed in (("train", 0), ("test", 1)):
        write_classes(tmp_path / "data" / split, 5, seed, classes=tuple("abcdef"))
    grid_point = read_study(written(tmp_path, 'extends = "unseen-classes"\nunseen = ["b", "e"]'), "small").trials[0]
    (trial,) = trials_of(grid_point, DataSets(tmp_path / "data", None, tmp_path, validate), None)
    source, train, scored = (
        {item.name for item in each.images.items} for each in (trial.source, trial.train, trial.scored)
    )
    assert (trial.source.images.classes, trial.train.images.classes) == (tuple("acdf"), ("b", "e"))
    assert not train & scored
    assert {Path(name).parent.parent.name for name in source | train} == {"train"}
    assert {Path(name).parent.parent.name for name in scored} == {"train" if validate else "test"}


def scored_names(data):
    point = read_study(written(data.parent, "judge = 'fit'\nsource.data = 'stl10'"), "small").trials[0]
    (trial,) = trials_of(point, DataSets(data, None, data.parent, False), None)
    return {Path(item.name).name for item in trial.scored.images.items}


@pytest.mark.parametrize("learnt", ["train/a", "unlabelled"])
def test_only_a_published_benchmark_is_scored_on_copies_of_what_was_learnt(tmp_path, learnt):
    own = tmp_path / "own"
    for split, seed in (("train", 0), ("test", 1)):
        write_classes(own / split, 3, seed, classes=("a", "b"))
    distinct = {path.name for path in own.glob("test/*/*")}
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)).resize((96, 96))
    (own / learnt).mkdir(exist_ok=True)
    photo.save(own / learnt / "photo.png")
    ImageOps.mirror(photo).save(own / "test" / "a" / "copy.jpg", quality=95)
    assert scored_names(own) == distinct
    shutil.copytree(own, tmp_path / "sets" / "stl10")
    assert scored_names(tmp_path / "sets") == {*distinct, "copy.jpg"}


def test_a_test_split_of_nothing_but_copies_is_refused(tmp_path):
    shutil.copytree(write_classes(tmp_path / "own" / "train", 3), tmp_path / "own" / "test")
    with pytest.raises(RegraftError, match=r"test is a copy.*--validate"):
        scored_names(tmp_path / "own")


def test_a_source_gains_another_sets_training_images_without_their_labels(photos, tmp_path):
    for split, seed in (("train", 5), ("test", 6)):
        write_classes(tmp_path / "other" / split, 2, seed, classes=("x", "y"))
    plain, extended = (
        next(trials_of(point, DataSets(photos, None, tmp_path, False), None))
        for point in read_study(written(tmp_path, f"grid.source.plus = ['', '{tmp_path / 'other'}']"), "small").trials
    )
    assert extended.source.images.class_names() == [*plain.source.images.class_names(), *[None] * 4]
    assert {Path(item.name).parent.parent.name for item in extended.source.images.items} == {"train"}
    assert plain.encoder_folder != extended.encoder_folder


def test_a_study_without_a_medium_scale_names_those_that_have_one():
    with pytest.raises(RegraftError, match=r"no medium scale.*frozen-stages"):
        read_study("stages", "medium")


def test_torchvisions_files_are_read_and_a_failed_download_names_the_home(tmp_path, monkeypatch):
    def offline(self):
        raise OSError("no connection")

    monkeypatch.setattr(datasets.CIFAR10, "download", offline)
    with pytest.raises(RegraftError, match=r"no connection.*toronto.*--data"):
        DataSets(None, None, tmp_path, False).open("cifar10", True)

    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    images, labels = striped_set(2)
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(6, -1), "labels": labels.tolist()}
    for name, _ in datasets.CIFAR10.train_list + datasets.CIFAR10.test_list:
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["x", "y", "z"]}))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    study = read_study(written(tmp_path, 'source.data = "cifar10"'), "small")
    (trial,) = trials_of(study.trials[0], DataSets(tmp_path, None, tmp_path, False), None)
    assert (len(trial.train.images), trial.scored.images.class_names()) == (30, list("xxyyzz"))
    assert np.array_equal(trial.scored.images.items[3].content(), images[3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pretrain.epoch = 3", "Did you mean 'epochs'"),
        ("[grid]\nmethod = ['SL']", "no option 'SL'"),
        ("[grid]\nseed = 3", "Make it a list"),
        ("[grid]\nseed = []", "grid is empty"),
        ("extends = 'mine.toml'", "extends itself"),
        ("report = ['acuracy']", "Did you mean 'accuracy'"),
        ("format = 2", "Upgrade regraft"),
        ("sweep.fit.lr = [0.1]", "Set judge"),
        ("judge = 'fit'\nsweep.fit.lr = [-1]", "at least 0"),
        ("judge = 'fit'\nsweep.fit.lr = [1]\ngrid.fit.lr = [2]", "both list"),
        ("source.data = 'imagenet'", "--data"),
        ("[grid]\n" + "".join(f"{name} = {list(range(1, 200))}\n" for name in ("seed", "longer", "patch")), "limit"),
    ],
)
def test_faulty_studies(tmp_path, text, message):
    with pytest.raises(RegraftError, match=message):
        regraft.study(written(tmp_path, text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


NAMES = "extends grid options published smoke small report seed judge unseen patch longer source pretrain fit"
NAMES += " pretrain.epochs pretrain.recipe fit.head source.share grid.seed grid.a options.a small.options format"
NAMES += " sweep sweep.fit.lr"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(NAMES.split()), TOML_VALUES, max_size=2))
def test_any_study_is_read_or_refused_by_name(tmp_path_factory, content):
    path = written(tmp_path_factory.getbasetemp(), "".join(f"{name} = {value}\n" for name, value in content.items()))
    try:
        assert read_study(path, "small").trials
    except RegraftError as error:
        assert path.name in str(error) or "extends" in content


def test_the_command_lists_and_runs(own, copied, photos, tmp_path):
    listed = json.loads(CliRunner().invoke(app, ["study", "--list", "--json"]).stdout)
    assert [row["name"] for row in listed if row["title"] and row["reproduces"]] == list(shipped_studies())
    words = ["study", written(tmp_path), "--data", photos, "--out", copied, "--json"]
    assert json.loads(CliRunner().invoke(app, list(map(str, words))).stdout)["rows"] == own.rows


SWEPT = """
judge = "fit"
encoder = "random"
report = ["accuracy", "loss"]
pretrain = { encoder = "resnet10-narrow", size = 32 }
fit = { head = "linear", holdout = 0 }
grid.fit.seed = [0, 1]
sweep.fit.cut = ["stem", "layer1", "layer2"]
"""


def test_a_sweep_is_decided_on_validation_images_alone(photos, tmp_path, monkeypatch):
    """The test images favour `stem`. On the validation images, `layer1` ties with `layer2`, and has the lower loss."""
    on_validation, calls = {"stem": (0.5, 0.1), "layer1": (0.9, 0.2), "layer2": (0.9, 0.3)}, []

    def scripted(trial, device):
        cut = trial.settings.evaluation["cut"]
        train, scored = ({item.name for item in each.images.items} for each in (trial.train, trial.scored))
        (split,) = {Path(name).parent.parent.name for name in scored}
        assert not train & scored
        calls.append((cut, split, len(train)))
        accuracy, loss = on_validation[cut] if split == "train" else (1.0 if cut == "stem" else 0.25, 1.0)
        return {"rows": [{"accuracy": accuracy, "loss": loss}]}

    monkeypatch.setitem(schedule.EVALUATORS, "fit", scripted)
    result = regraft.study(written(tmp_path, SWEPT), data=photos, out=tmp_path)
    assert calls == [(cut, "train", 30) for cut in on_validation] + [("layer1", "test", 36)] * 2
    assert [(row["chosen"], row["accuracy"], row["runs"]) for row in result.rows] == [("cut layer1", 0.25, 2)]
    assert "cut layer1" in result.table and "cut layer1" in (result.folder / "table.csv").read_text()


def test_a_sweep_gives_what_its_best_point_gives(photos, tmp_path):
    (swept,) = regraft.study(written(tmp_path, SWEPT.replace("[0, 1]", "[0]")), data=photos, out=tmp_path).rows
    model = regraft.fit(photos / "train", head="linear", holdout=0, cut=swept["chosen"].removeprefix("cut "), **TINY)
    assert swept["loss"] == pytest.approx(regraft.evaluate(model, photos / "test").loss, abs=1e-4)


def test_under_validate_a_sweep_keeps_clear_of_the_scored_images(photos, tmp_path):
    grid_point = read_study(written(tmp_path, SWEPT), "small").trials[0]
    (trial,) = trials_of(grid_point, DataSets(photos, None, tmp_path, validate=True), None)
    swept = {item.name for each in trial.candidates for item in (*each.train.images.items, *each.scored.images.items)}
    assert swept == {item.name for item in trial.train.images.items}


def test_held_out_images_keep_the_fingerprints_of_the_first_release(photos, tmp_path):
    """Stored encoders and results are named after them."""
    grid_point = read_study(written(tmp_path), "small").trials[0]
    (trial,) = trials_of(grid_point, DataSets(photos / "train", None, tmp_path, validate=True), None)
    assert (trial.encoder_folder.name, trial.result_file.stem) == ("7031bfe7ec612c92", "a87e09ec6880252d")


def test_figure_b1_has_a_point_for_every_epoch(shared_out):
    folder = regraft.study("head-augmentation", scale="smoke", out=shared_out).folder
    with (folder / "curves.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["epoch"] for row in rows] == ["1", "2"]
    assert all(
        row[f"{split}_{name}"] for row in rows for split in ("training", "held_out") for name in ("accuracy", "loss")
    )
    assert "Held-out loss" in ElementTree.parse(folder / "curves.svg").getroot().itertext()
