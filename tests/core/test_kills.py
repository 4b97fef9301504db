"""Each command is stopped at each of its writes, by a kill or by a full disk."""

import json
import shutil
from functools import partial

import pytest
from helpers import SMALL_PROJECTOR, TINY
from killer import every_state, forks

import regraft
from regraft import RegraftError
from regraft.web.labelling.images import ImageFolder
from regraft.web.labelling.session import Notes, Session
from regraft.web.labelling.table import LabelTable

pytestmark = forks
SMALL = TINY | {"encoder": "test_resnet", "stem_stride": 4, "device": "cpu"}
TRAINED = SMALL | {"epochs": 1, "batch_size": 18}
STUDY = """
title = "One trial"
judge = "fit"
report = ["accuracy"]
pretrain = { encoder = "resnet10-narrow", scratch = true, size = 32, epochs = 1, projector = "none" }
grid.seed = [0]
"""


def label_one(images, table):
    table.parent.mkdir(exist_ok=True)
    folder = ImageFolder(images)
    session = Session(folder, LabelTable(table, folder, False), Notes.beside(table), ["cat"])
    session.label("tab", {len(session.snapshot.labels): ["cat"]})


@pytest.fixture(scope="module")
def commands(photos, model_folder, tmp_path_factory):
    """Each way of writing, as a function of a path. It can be repeated, and then finishes what was begun."""
    train, few = photos / "train", sorted(photos.glob("test/down/*"))[:2]
    model = regraft.load(model_folder)
    (study := tmp_path_factory.mktemp("study") / "one.toml").write_text(STUDY)
    return {
        "study": lambda out: regraft.study(study, scale="smoke", data=photos, out=out),
        "fit": lambda out: regraft.fit(train, out=out, resume=True, **SMALL),
        "update": lambda out: regraft.update(model_folder, few, ["down"] * 2, out=out, resume=True),
        "pretrain": lambda out: regraft.pretrain(
            train, out=out, resume=True, snapshots=1, **TRAINED, **SMALL_PROJECTOR
        ),
        "distill": lambda out: regraft.distill(model, train, out=out, resume=True, cached_views=0, **TRAINED),
        "diagnose": lambda out: regraft.diagnose(model_folder, train, out=out, overwrite=True),
        "save": lambda out: model.save(out, overwrite=True),
        "export": lambda out: regraft.export(model_folder, out),
        "predict": lambda out: regraft.predict(model, few, out=out / "rows.csv", overwrite=True),
        "sort": lambda out: regraft.predict(model, few, sort_into=out),
        "draw": lambda out: regraft.predict(model, few, draw=out),
        "suggest": lambda out: regraft.suggest(train, count=3, model=model, out=out / "picks.csv", overwrite=True),
        "label": lambda out: label_one(train, out / "labels.csv"),
    }


@pytest.fixture(
    params=[
        "fit",
        "update",
        "pretrain",
        "distill",
        "diagnose",
        "save",
        "export",
        "predict",
        "sort",
        "draw",
        "suggest",
        "label",
        "study",
    ]
)
def name(request):
    return request.param


def visible(folder):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if ".regraft-" not in name}


def test_a_kill_leaves_only_whole_files_and_the_next_command_no_litter(commands, name, tmp_path):
    (root := tmp_path / "root").mkdir()
    *states, last = every_state(root, partial(commands[name], root / "out"), tmp_path / "states")
    whole = visible(last)
    assert whole
    assert not list(last.rglob(".regraft-*"))
    for state in states:
        for file, content in visible(state).items():
            if file.endswith("run.json"):  # it gains its checksums at the end
                assert json.loads(content)["command"]
            elif file in whole or name != "study":  # which deletes the models that it has scored
                assert content == whole[file]
        assert ("out/config.json" in visible(state)) <= ("out/model.safetensors" in visible(state))

    if name not in ("draw", "export"):  # which take only an empty folder
        littered = [state for state in states if list(state.rglob("*.partial"))]
        for state in (littered[len(littered) // 2], littered[-1]):
            commands[name](state / "out")
            assert visible(state).keys() == whole.keys()
            assert not list(state.rglob(".regraft-*"))


def test_a_full_disk_gets_a_plain_message_and_leaves_nothing(commands, name, tmp_path):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    commands[name](tmp_path / "first")  # so that the cache is full, and it is the output that fails
    largest = max(map(len, visible(tmp_path / "first").values()))
    shutil.rmtree(tmp_path / "first")
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest // 2, before[1]))
    try:
        with pytest.raises(
            RegraftError, match=r"Cannot write .*/out\b[^:]*: File too large\. Free some space"
        ) as caught:
            commands[name](tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert ".regraft-" not in str(caught.value)
    assert not list(tmp_path.rglob(".regraft-*"))


def test_a_killed_export_never_leaves_a_file_beside_the_description_of_another(model_folder, photos, tmp_path):
    path = tmp_path / "out" / "m.onnx"
    regraft.export(model_folder, path, portable=True)
    old = visible(path.parent)
    other = regraft.fit(sorted(photos.glob("train/[ad]*/*")), ["x"] * 12 + ["y"] * 12, **SMALL)
    replace = partial(regraft.export, other, path, portable=True, overwrite=True)
    *states, last = every_state(path.parent, replace, tmp_path / "states")
    new = visible(last)
    assert old.keys() == new.keys() == {"m.onnx", "m.onnx.json"}
    assert not old.items() & new.items()
    for found in map(visible, states):
        assert "m.onnx" in found
        assert found.items() <= old.items() or found.items() <= new.items()
