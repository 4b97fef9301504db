"""`label` without a browser: the table, the model's help, and who the server answers."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import webbrowser
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
from helpers import CLASSES, TINY, save, striped_set, write_classes, write_clip
from killer import posix
from scipy.stats import binomtest
from web.tabs import save_outside

import regraft
from regraft import RegraftError
from regraft.data.sources import open_splits
from regraft.data.tables.columns import Columns
from regraft.tasks.whole_image.tag_labels import TagLabels
from regraft.web.labelling import table as table_module
from regraft.web.labelling.images import ImageFolder
from regraft.web.labelling.session import Notes, Session
from regraft.web.labelling.table import LabelTable


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Sixty images. Each lies in the folder of its true class, which the page pays no attention to."""
    root = tmp_path_factory.mktemp("unlabelled")
    for number, (pixels, label) in enumerate(zip(*striped_set(20, seed=5), strict=True)):
        save(root / CLASSES[label] / f"{number % 20}.png", pixels)
    return root


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def serve(folder, table, model_folder):
    pages = []

    def start(images=folder, **options):
        options = {"encoder": model_folder, "device": "cpu"} | options
        pages.append(regraft.label(images, table, browser=False, wait=False, **options))
        return pages[-1]

    yield start
    for page in pages:
        page.close()


def session_on(folder, table, is_tags=False):
    if table.exists():
        os.utime(table, (0, 0))  # so that the page need not wait for whoever wrote it
    images = ImageFolder(folder)
    return Session(images, LabelTable(table, images, is_tags), Notes.beside(table))


def give(session, name, *labels, tab="a"):
    for label in labels:
        session.add_class("another", label)
    session.label(tab, {session.folder.positions[name]: list(labels)})


def rows_of(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


def labels_in(table):
    return {name: row.get("label", row.get("labels")) for name, row in rows_of(table).items()}


def request(page, path, body=None, **headers):
    """Return the status and the body. A path with a leading slash lacks the token."""
    address = urlsplit(page.url)
    connection = HTTPConnection(address.netloc)
    try:
        path = path if path.startswith("/") else address.path + path
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def ask(page, what, **query):
    page._worker.wait(for_all_images=True)
    status, body = request(page, f"api/{what}", query or None)
    assert status == 200, body
    return json.loads(body)


def tiles(page, view, name=""):
    return ask(page, "grid", view=view, name=name)["tiles"]


def truth(tile):
    return tile["name"].partition("/")[0]


def label_truthfully(page, shown, do="label"):
    labels = [[tile["id"], [truth(tile)]] for tile in shown]
    assert request(page, "api/action", {"tab": "a", "do": do, "labels": labels})[0] == 200


def test_offers_lead_to_a_table_that_fit_validates_on_the_random_images(serve, folder, table):
    page = serve(classes=CLASSES)
    picks = tiles(page, "start")[:6]
    assert {truth(tile) for tile in picks} == set(CLASSES)
    label_truthfully(page, picks)
    checks = tiles(page, "check")
    assert len(checks) == 10 and all(tile["guess"] is None for tile in checks)
    for name in CLASSES:
        offered = tiles(page, "offers", name)
        assert np.mean([truth(tile) == name for tile in offered]) > 0.8
        assert not {tile["id"] for tile in offered} & {tile["id"] for tile in checks}
        label_truthfully(page, offered + checks, do="accept")
    assert {row["split"] for row in rows_of(table).values()} == {"train"}
    assert ask(page, "state")["accuracy"] is None
    assert regraft.fit(folder, table, **TINY).validation is None  # the offers are the easy images

    label_truthfully(page, checks)
    validation = {name for name, row in rows_of(table).items() if row["split"] == "validation"}
    assert validation == {tile["name"] for tile in checks}
    model = regraft.fit(folder, table, **TINY)
    assert (model.classes, model.validation.images) == (CLASSES, 10)

    # Without that split, `fit` learns from the random images too, and still takes its figure from them alone.
    table.write_text(table.read_text().replace(",validation,", ",train,"))
    assert regraft.fit(folder, table, **TINY).validation.images == 10


def test_the_random_picks_of_suggest_are_asked_for_and_never_offered(folder, table):
    table.write_text("file,label,picked\n" + "".join(f"down/{number}.png,,random\n" for number in range(20)))
    session = session_on(folder, table)
    session.add_class("a", "down")
    session.accept("a", "down", {session.folder.positions[name]: ["down"] for name in rows_of(table)}, [])
    assert not session.snapshot.labels


def test_the_accuracy_is_of_a_model_that_has_seen_neither_the_random_images_nor_their_copies(
    serve, folder, tmp_path, table
):
    images = shutil.copytree(folder, tmp_path / "images")
    rows = [f"{name}/{number}.png,{name},train" for name in CLASSES for number in range(10)]
    rows += [f"{name}/{number}.png,{name},validation" for name in CLASSES for number in (10, 11, 12)]
    # Only a model that has learnt from this image, or from its copies, can know its class.
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    for number, split in enumerate(["validation", "train", "train", "train"]):
        rows.append(f"{save(images / f'noise{number}.png', noise).name},noise,{split}")
    table.write_text("\n".join(["file,label,split", *rows]))
    accuracy = ask(serve(images), "state")["accuracy"]
    expected = binomtest(9, 10).proportion_ci(method="wilson")
    assert (accuracy["value"], accuracy["images"]) == (0.9, 10)
    assert (accuracy["low"], accuracy["high"]) == pytest.approx(expected, abs=1e-4)


def test_the_views_find_a_forgotten_class_similar_images_and_a_wrong_label(serve, table):
    rows = [f"{name}/{number}.png,{name}" for name in ("across", "down") for number in range(8)]
    table.write_text("\n".join(["file,label", *rows, "down/8.png,across"]))
    page = serve()
    assert {truth(tile) for tile in tiles(page, "unlike")[:5]} == {"checks"}
    assert {truth(tile) for tile in tiles(page, "similar", "down/0.png")[:4]} == {"down"}
    assert truth(tiles(page, "unsure")[0]) == "checks"
    mistake = tiles(page, "mistakes")[0]
    assert (mistake["name"], mistake["guess"]) == ("down/8.png", ["down"])
    page._session.keep("a", [mistake["id"]])  # the person insists
    assert mistake["id"] not in [tile["id"] for tile in tiles(page, "mistakes")]
    for label in ("down", "across"):  # a label that is given anew is judged anew
        page._session.label("a", {mistake["id"]: [label]})
    assert tiles(page, "mistakes")[0]["id"] == mistake["id"]

    unticked = tiles(page, "offers", "down")[0]["id"]
    page._session.accept("a", "down", {}, [unticked])
    assert unticked not in [tile["id"] for tile in tiles(page, "offers", "down")]


def test_a_models_answers_are_offered_and_none_is_saved_unasked(serve, folder, table, model_folder):
    page = serve(model=model_folder)
    answers = {os.path.relpath(row.file, folder): row.label for row in regraft.predict(model_folder, folder)}
    page._session.rename("a", "down", "upright")
    offered = {tile["name"]: name for name in ("across", "checks", "upright") for tile in tiles(page, "offers", name)}
    assert len(offered) == 50
    assert offered == {name: answers[name].replace("down", "upright") for name in offered}
    assert not table.exists()


def test_a_table_keeps_its_rows_columns_and_title(folder, table):
    lines = ["My photos", "note;Image;Class", "x;C:\\old\\across\\1.png;a", "y;gone.png;a", "z;down/2.png;", "held;;"]
    table.write_text("\r\n".join(lines), encoding="utf-8-sig")
    session = session_on(folder, table)
    assert session.snapshot.labels == {session.folder.positions["across/1.png"]: ("a",)}
    give(session, "down/2.png", "=1+1")
    session.rename("a", "a", "b, c")
    assert table.read_bytes().decode().split("\r\n") == [
        "\ufeffMy photos",
        "note;Image;Class",
        "x;C:\\old\\across\\1.png;b, c",
        "y;gone.png;b, c",
        "z;down/2.png;'=1+1",
        "held;;",
        "",
    ]
    assert open_splits(folder, table)["train"].classes == ("=1+1", "b, c")


def test_a_restart_finds_everything_as_it_was(folder, table):
    first = session_on(folder, table)
    first.add_class("a", "unused")
    give(first, "down/1.png", "b")
    first.skip("a", [3])
    first.remember_place("offers", "b")
    second = session_on(folder, table)
    assert (second.snapshot.classes, second.place) == (["unused", "b"], ["offers", "b"])
    assert second.snapshot.labels == first.snapshot.labels
    assert np.flatnonzero(second.snapshot.is_skipped).tolist() == [3]
    assert np.array_equal(second.snapshot.is_validation, first.snapshot.is_validation)
    table.unlink()
    assert session_on(folder, table).snapshot.classes == []


def test_each_tab_undoes_its_own_actions_and_spares_the_others(folder, table):
    session = session_on(folder, table)
    session.add_class("c", "cat")
    session.add_class("c", "dog")
    session.label("a", {0: ["cat"], 1: ["cat"]})
    session.label("b", {1: ["dog"], 2: ["dog"]})
    session.rename("a", "cat", "dog", may_merge=True)
    assert session.snapshot.classes == ["dog"]
    session.undo("a")
    assert (session.snapshot.classes, session.snapshot.labels[0]) == (["cat", "dog"], ("cat",))
    session.accept("a", "cat", {2: ["cat"]}, [])  # an old offer
    session.undo("a")
    assert session.snapshot.labels == {1: ("dog",), 2: ("dog",)}


def test_undoing_every_label_leaves_a_table_that_opens(folder, table):
    session = session_on(folder, table)
    give(session, "down/1.png", "b")
    session.undo("a")
    assert rows_of(table) == {} == session_on(folder, table).snapshot.labels


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("file;label;t\r\ndown/0.png; ;-3,5\r\n", "file;label;t\r\ndown/0.png;b;-3,5\r\n"),
        ("Batch 7\nnote\tfile\tclass", "Batch 7\nnote\tfile\tclass\n\tdown/0.png\tb\n"),
        ("\ufefffile;label;who\r\n", "\ufefffile;label;who\r\ndown/0.png;b;\r\n"),
        ("sep=;\nfile;label\nx.png;=A1\n", "sep=;\nfile;label\nx.png;=A1\ndown/0.png;b\n"),
        ("file\rdown/0.png\rdown/1.png\r", "file,label\rdown/0.png,b\rdown/1.png,\r"),
        (
            "file,label,split\ndown/0.png,a,Val\ndown/1.png, A \n",
            "file,label,split\ndown/0.png,b,Val\ndown/1.png, A \n",
        ),
        (
            '"file","n","label"\n"down/1.png", "x,\n""y""",a\n\n"file","n","label"\n"down/0.png",007,"a"\n',
            '"file","n","label"\n"down/1.png", "x,\n""y""",a\n\n"file","n","label"\n"down/0.png",007,"b"\n',
        ),
    ],
)
def test_only_the_cell_that_was_set_changes(folder, table, before, after):
    save_outside(table, before)
    give(session_on(folder, table), "down/0.png", "b")
    assert table.read_bytes().decode() == after


def test_a_spreadsheet_that_saves_an_old_copy_loses_nothing(folder, table):
    session = session_on(folder, table)
    for number in range(3):
        give(session, f"down/{number}.png", "old")
    sheet = table.read_text().replace("0.png,old", "0.png,edited").replace("picked", "picked,note")
    give(session, "down/4.png", "new")
    give(session, "down/2.png", "new")
    for _ in range(2):  # it stays open across a restart, and is saved again
        save_outside(table, sheet)
        session = session_on(folder, table)
        with pytest.raises(RegraftError, match="Answer the question"):
            give(session, "down/5.png", "new")
        session.answer(session.table.question.about, restores=True)
        assert list(labels_in(table).values()) == ["edited", "old", "new", "new"]
    assert "note" in rows_of(table)["down/4.png"]

    give(session, "down/6.png", "last")
    save_outside(table, table.read_text().replace("last", ""))
    session.refresh()
    assert (labels_in(table)["down/6.png"], session.table.question) == ("", None)


def test_a_save_waits_for_a_program_that_is_still_writing(folder, table, monkeypatch):
    session = session_on(folder, table)
    session.add_class("a", "b")
    with table.open("w") as writer:
        print("file,label\ndown/1.png,a", file=writer, flush=True)

        def finish(seconds):
            print("down/2.png,a", file=writer, flush=True)
            os.utime(table, (0, 0))

        written_at = table.stat().st_mtime
        monkeypatch.setattr("time.time", lambda: written_at)
        monkeypatch.setattr("time.sleep", finish)
        session.label("a", {session.folder.positions["down/0.png"]: ["b"]})
    assert labels_in(table) == {"down/1.png": "a", "down/2.png": "a", "down/0.png": "b"}


def test_spellings_that_fit_takes_for_one_class_are_one(folder, table):
    table.write_text("file,label\ndown/0.png,Polar bear\ndown/1.png,polar bear\n")
    session = session_on(folder, table)
    assert (session.add_class("a", "POLAR BEAR"), session.snapshot.classes) == ("Polar bear", ["Polar bear"])
    session.rename("a", "Polar bear", "bear")
    assert set(labels_in(table).values()) == {"bear"}


def test_a_table_that_cannot_be_read_or_written_is_left_alone_until_it_can(folder, table, monkeypatch):
    session = session_on(folder, table)
    give(session, "down/0.png", "a")
    good = table.read_bytes()
    table.write_bytes(good + "down/1.png,é,train".encode("latin-1"))
    with pytest.raises(RegraftError, match="save as CSV UTF-8"):
        give(session, "down/2.png", "b")
    save_outside(table, good.decode() + "down/1.png,é,train,")
    with monkeypatch.context() as patch, pytest.raises(RegraftError, match="write-protected"):
        patch.setattr(table_module.os, "access", lambda *_: False)
        give(session, "down/2.png", "a")
    assert len(session.snapshot.labels) == 2
    give(session, "down/2.png", "b")
    assert list(labels_in(table).values()) == ["a", "é", "b"]


def test_tags_tell_an_image_without_any_from_one_that_nobody_confirmed(folder, table):
    table.write_text("file,labels,note\ndown/0.png,,listed\ndown/1.png,,listed\n")
    session = session_on(folder, table, is_tags=True)
    give(session, "down/1.png", "b", "a")
    give(session, "down/2.png")
    give(session, "down/3.png", "a")
    session.undo("a")
    with pytest.raises(RegraftError, match="several labels"):
        give(session, "down/4.png", "a;b")
    splits = open_splits(folder, table, Columns(several_labels=True))
    assert splits["train"].class_names() == [None, '["a", "b"]', "[]"]
    assert rows_of(table)["down/0.png"] == {"file": "down/0.png", "labels": "", "note": "listed"}
    assert session_on(folder, table, is_tags=True).snapshot.labels == session.snapshot.labels


def test_a_table_of_tags_goes_to_fit_and_that_model_back_to_the_page(serve, folder, table):
    session = session_on(folder, table, is_tags=True)
    tags = {"across": ["wide, flat"], "checks": [], "down": ["straight up"]}
    for name in ("wide, flat", "straight up"):
        session.add_class("a", name)
    session.label("a", {image: tags[name.partition("/")[0]] for image, name in enumerate(session.folder.names)})
    model = regraft.fit(folder, table, task="multilabel", **TINY)
    assert model.classes == ("straight up", "wide, flat")

    table.unlink()
    page = serve(model=model)
    answers = {os.path.relpath(row.file, folder): row.labels for row in model.predict(folder)}
    offered = tiles(page, "offers", "straight up")
    assert offered and all(tile["guess"] == answers[tile["name"]] for tile in offered)


@pytest.mark.parametrize("cells", [["a|b", ""], ['"a,b"', "a"], ["a b", "a"], ["a;b", ""], ["['a' 'b']", ""], ["", ""]])
@pytest.mark.parametrize("tags", [[], ["b", "c"], ["a, b or c"]])
def test_new_tags_never_change_how_fit_reads_the_other_rows(folder, table, cells, tags):
    def read():
        train = open_splits(folder, table, Columns(several_labels=True))["train"]
        named = TagLabels().for_training(train)
        return {os.path.basename(item.name): own for item, own in zip(named.items, named.class_names(), strict=True)}

    table.write_text("file,labels\n" + "".join(f"down/{number}.png,{cell}\n" for number, cell in enumerate(cells)))
    before, session = read() if any(cells) else {}, session_on(folder, table, is_tags=True)
    give(session, "down/2.png", *tags)
    give(session, "down/3.png", "a")
    assert read() == before | {"2.png": json.dumps(tags), "3.png": '["a"]'}


def test_images_in_a_test_folder_stay_test_images(photos, table):
    session = session_on(photos, table)
    give(session, "test/down/12.png", "down")
    session.accept("a", "down", {session.folder.positions["test/down/13.png"]: ["down"]}, [])
    assert [(name, row["split"]) for name, row in rows_of(table).items()] == [("test/down/12.png", "test")]


def test_the_server_answers_only_its_own_page(serve, table):
    page = serve(classes="a")
    port, action = urlsplit(page.url).port, {"tab": "a", "do": "label", "labels": [[0, ["a"]]]}
    assert urlsplit(page.url).hostname == "127.0.0.1"
    for path in ("/", "/api/state", "/image/small/0", f"/{'0' * 32}/api/state"):
        assert request(page, path)[0] == 403
    assert request(page, "api/state", Host=f"other.invalid:{port}")[0] == 403
    for origin in ("http://other.invalid", "null", "http://127.0.0.1"):
        assert request(page, "api/action", action, Origin=origin)[0] == 403
    for path in ("image/small/60", "image/small/-1", "image/huge/0", "../server.py", "%2e%2e%2fserver.py"):
        assert request(page, path)[0] == 404
    for wrong in ({"do": "?"}, {"labels": [[60, ["a"]]]}, {"labels": [[0, "ab"]]}, {"labels": [[0, [" "]]]}):
        assert request(page, "api/action", action | wrong)[0] == 400
    assert not table.exists()
    assert request(page, "api/action", action, Origin=f"http://127.0.0.1:{port}")[0] == 200
    assert request(page, "image/small/0")[1].startswith(b"\xff\xd8")


def test_unreadable_images_are_listed_and_a_missing_encoder_leaves_labelling_by_hand(serve, tmp_path, table):
    images = write_classes(tmp_path / "images", 1)
    (images / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    page = serve(images, classes=CLASSES, encoder=tmp_path / "missing.pt")
    assert "missing.pt does not exist" in ask(page, "state")["failure"]
    assert [(tile["name"], bool(tile["error"])) for tile in tiles(page, "unreadable")] == [("cut.jpg", True)]
    label_truthfully(page, tiles(page, "start"))
    label_truthfully(page, tiles(page, "check"))
    assert len(rows_of(table)) == 3


def test_what_cannot_be_labelled_stops_at_once(serve, folder, table, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(RegraftError, match="holds no images"):
        serve(tmp_path / "empty")
    (tmp_path / "empty" / "a.png").write_text("?")
    with pytest.raises(RegraftError, match=r"No image in .* can be read"):
        serve(tmp_path / "empty")
    with pytest.raises(RegraftError, match="Cannot write"):
        regraft.label(folder, tmp_path / "empty" / "a.png" / "labels.csv")
    with pytest.raises(RegraftError, match="cannot label for"):
        serve(task="regression")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RegraftError, match="another --port"):
        serve(port=taken.getsockname()[1])
    table.write_text("file,species\ndown/0.png,a\n")
    with pytest.raises(RegraftError, match="no column called label"):
        serve()
    for text in ("a,b\n1,2\n", "file,label,xmin,ymin,xmax,ymax\ndown/0.png,a,1,1,2,2\n"):
        table.write_text(text)
        with pytest.raises(RegraftError, match=r"called file|cannot draw") as caught:
            serve()
        assert "-column" not in str(caught.value) and "--task" not in str(caught.value)
    table.write_text("file,label\ndown/0.png,a\n")
    with serve(), pytest.raises(RegraftError, match="Another `regraft label`"):
        serve()
    assert len(tiles(serve(), "labelled")) == 1


def test_the_page_can_be_served_before_torch_has_loaded():
    program = "import sys, regraft; regraft.label; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@posix
def test_the_browser_gets_the_token_through_a_private_file(folder, table, model_folder, browser, monkeypatch):
    addresses = []
    monkeypatch.setattr(webbrowser, "open", addresses.append)
    with regraft.label(folder, table, wait=False, encoder=model_folder) as page:
        (address,) = addresses
        assert urlsplit(page.url).path.strip("/") not in address
        assert os.stat(os.path.dirname(urlsplit(address).path)).st_mode & 0o077 == 0
        tab = browser.new_page()
        with tab.expect_response(page.url) as answer:
            tab.goto(address, wait_until="commit")
        assert answer.value.ok
        tab.close()
    assert not list(table.parent.glob("*.partial"))


@posix
def test_saving_keeps_the_permissions_of_the_table(folder, table):
    table.write_text("file,label\ndown/0.png,a\n")
    table.chmod(0o660)
    give(session_on(folder, table), "down/1.png", "b")
    assert (len(rows_of(table)), table.stat().st_mode & 0o777) == (2, 0o660)


def test_the_frames_of_clips_are_labelled_into_a_table_that_fit_reads(serve, table, tmp_path):
    frames, _ = striped_set(4, seed=7)
    for place, name in enumerate(CLASSES):
        for half, own in enumerate(np.split(frames[4 * place : 4 * place + 4], 2)):
            write_clip(tmp_path / "clips" / name / f"{half}.mp4", own, [0, 0.5])
    page = serve(tmp_path / "clips", every="0.5s", classes=CLASSES)
    shown = tiles(page, "unlabelled")
    assert [tile["name"] for tile in shown[:3]] == ["across/0.mp4#t=0", "across/0.mp4#t=0.5", "across/1.mp4#t=0"]
    assert request(page, f"image/small/{shown[1]['id']}")[1].startswith(b"\xff\xd8")
    label_truthfully(page, shown)
    assert "needs 30 clips" in ask(page, "state")["noFigure"] and len(set(page._worker.groups)) == 6
    assert {row["split"] for row in rows_of(table).values()} == {"train"}
    page.close()
    assert regraft.check(tmp_path / "clips", labels=table).error is None
    (images,) = open_splits(tmp_path / "clips", table).values()
    assert images.label_counts() == dict.fromkeys(CLASSES, 4)
    assert ImageFolder(tmp_path / "clips" / "down" / "1.mp4").names == ["1.mp4#t=0"]


def test_a_clip_is_set_aside_whole(tmp_path):
    first = write_clip(tmp_path / "0.mp4", striped_set(1)[0], range(3))
    for number in range(1, 30):
        shutil.copy(first, tmp_path / f"{number}.mp4")
    folder = ImageFolder(tmp_path)
    clips = [folder.names[image].partition("#")[0] for image in folder.reserved]
    assert (len(clips), len(set(clips))) == (30, 10)
