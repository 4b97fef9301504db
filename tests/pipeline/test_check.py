import json
import shutil

import numpy as np
import pytest
from helpers import TINY, save, striped_set, write_classes, write_scenes
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.tasks.registry import TASKS


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def test_clean_data(photos):
    checked = regraft.check(photos)
    assert (checked.findings, checked.error, checked.splits["test"].classes) == (
        [],
        None,
        {"across": 6, "checks": 6, "down": 6},
    )
    assert "No faults found" in run("check", photos).stdout


def test_every_fault_is_listed_with_its_files(tmp_path):
    train, test = write_classes(tmp_path / "train", 12), write_classes(tmp_path / "test", 1, seed=1)
    shutil.copy(train / "across" / "0.png", train / "across" / "copy.png")
    shutil.copy(train / "across" / "1.png", train / "down" / "wrong.png")
    shutil.copy(train / "down" / "30.png", test / "down" / "leak.png")
    (train / "down" / "empty.jpg").touch(), (train / "notes.txt").touch()
    (
        save(train / "loose.png"),
        save(train / "down" / "small.png"),
        save(train / "\x1b[31mrare" / "1.png", np.zeros((50, 90), "B")),
        save(test / "new" / "1.png"),
    )
    checked = regraft.check(tmp_path)
    items = {finding.kind: " ".join(finding.items) for finding in checked.findings}
    expected = {"unreadable": "empty.jpg", "skipped": "notes.txt", "unlabelled": "loose.png", "duplicates": "copy.png"}
    expected |= {
        "conflict": "wrong.png",
        "overlap": "leak.png",
        "few": "rare (1)",
        "imbalance": "rare (1)",
        "unknown": "new",
    }
    assert {kind: text for kind, text in expected.items() if text in items.get(kind, "")} == expected
    assert checked.splits["train"].sizes == {"smallest": (8, 8), "median": (32, 32), "largest": (90, 50)}
    result = run("check", tmp_path)
    assert (result.exit_code, "\x1b" in result.stdout) == (0, False)


def test_data_that_would_stop_fit_is_still_listed(tmp_path):
    for path in write_classes(tmp_path, 2).glob("*/*"):
        path.write_bytes(b"")
    result = run("check", tmp_path, "--json")
    assert len(json.loads(result.stdout)["findings"][0]["items"]) == 6
    with pytest.raises(RegraftError, match="cannot be read"):
        raise result.exception


def test_coco_data_counts_objects(tmp_path):
    assert regraft.check(write_scenes(tmp_path, 5)).splits["train"].classes == {"<triangle>": 5, "square": 5}


def test_the_cache_is_shown_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "regraft").mkdir()
    with (tmp_path / "regraft" / "some.pixels").open("wb") as file:
        file.truncate(20_000_000)
    assert f"{tmp_path / 'regraft'} holds 0.02 GB" in run("cache").stdout
    assert "holds 0.00 GB" in run("cache", "--clear").stdout
    assert list(tmp_path.rglob("*")) == [tmp_path / "regraft"]


def test_what_was_understood_and_what_was_not_used(tmp_path):
    rows = [f"{path},{path.parent.name},{n % 6},x" for n, path in enumerate(write_classes(tmp_path, 6).glob("*/*"))]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,patient,note", *rows]))
    shown = run("check", tmp_path / "labels.csv", "--group-column", "patient").stdout
    assert "labels in 'label', groups in 'patient'): 18 training images." in shown
    assert "Not used:\n  column 'note'\n" in shown


def test_data_that_draws_a_warning_is_not_without_faults(tmp_path):
    shown = run("check", write_classes(tmp_path, 5, classes=("no_dog", "no dog", "cat"))).stdout
    assert ("nearly the same name" in shown, "No faults" in shown) == (True, False)


def test_lists_and_fractions_are_checked_as_tags_and_numbers():
    images = striped_set(2)[0]
    assert regraft.check(images, [["a", "b"], ["a"], []] * 2).splits["train"].classes == {"a": 4, "b": 2}
    numbers = regraft.check(images, np.arange(6) / 7)
    assert (numbers.findings, numbers.error, numbers.splits["train"].classes) == ([], None, {})


def test_a_split_without_labels_and_a_patient_in_two_splits_are_faults(tmp_path):
    for number in range(4):
        save(tmp_path / f"{number}.png")
    rows = ["file,label,split,patient", "0,a,train,p", "1,b,train,q", "2,a,test,q", "3,,val,r"]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    found = {(f.kind, f.split): f.items for f in regraft.check(tmp_path, group_column="patient").findings}
    assert (found["overlap", "train and test"], found["unscored", "validation"]) == (("q",), ())


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    counts=st.dictionaries(st.sampled_from(["good", "Good", "bad", "a;b", "1.5", ""]), st.integers(1, 3), min_size=1),
    scored=st.sampled_from([None, "good", "new", ""]),
    fault=st.sampled_from([None, None, "unreadable", "copies"]),
    flags=st.fixed_dictionaries(
        {},
        optional={
            "task": st.sampled_from(list(TASKS)),
            "recall": st.just(0.5),
            "normal": st.sampled_from(["bad", "absent"]),
            "group_column": st.just("part"),
        },
    ),
)
def test_check_gives_the_verdict_of_fit(tmp_path_factory, counts, scored, fault, flags):
    folder, labels = tmp_path_factory.mktemp("data"), [name for name, count in counts.items() for _ in range(count)]
    rows = [(label, "train") for label in labels] + ([] if scored is None else [(scored, "test")])
    for number in range(len(rows)):
        save(folder / f"{number}.png", striped_set(1, seed=0 if fault == "copies" else number)[0][0])
    if fault == "unreadable":
        (folder / "0.png").write_bytes(b"")
    lines = [f"{number}.png,{label},{split},{number // 2}" for number, (label, split) in enumerate(rows)]
    (folder / "labels.csv").write_text("\n".join(["file,label,split,part", *lines]))

    def verdict(command):
        try:
            return getattr(command(folder, **flags, **TINY), "error", None)
        except RegraftError as error:
            return str(error)

    assert verdict(regraft.check) == verdict(regraft.fit)


def test_class_folders_with_boxes_can_still_be_classified(tmp_path):
    box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for image in list(write_classes(tmp_path, 3).glob("*/*")):
        voc = f"<annotation><filename>{image.name}</filename><object><name>bar</name>{box}</object></annotation>"
        image.with_suffix(".xml").write_text(voc)
    with pytest.raises(RegraftError, match="--task classification"):
        regraft.check(tmp_path)
    model = regraft.fit(tmp_path, task="classification", **TINY)
    assert regraft.evaluate(model, tmp_path).images == 9


def test_classes_are_counted_as_fit_spells_them():
    checked = regraft.check(striped_set(2)[0], ["cat", "cat", "Cat", "dog", "dog", "dog"])
    assert checked.splits["train"].classes == {"cat": 3, "dog": 3}
