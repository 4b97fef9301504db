"""The labelling page in a real browser."""

import os
import shlex
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CLASSES, write_classes
from web.tabs import Tab, labels_in, save_outside, serve
from web.walk import Walk

import regraft
from regraft.core.settings import FitSettings
from regraft.data.sources import open_images
from regraft.data.store import build_store
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.networks.encoders.encoder import POOLED
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.inference import Inference
from regraft.web.labelling import words

MARKUP = "<img src=x onerror=alert(1)>"
SEEDS = {f"{name}/{30 * place + step}.png": name for place, name in enumerate(CLASSES) for step in (0, 1)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("unlabelled"), 30, seed=5)


@pytest.fixture(scope="module")
def tabs(browser):
    return Tab(browser), Tab(browser)


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def start(tabs, folder, table, model_folder):
    """Return a function that starts the command anew, on a table with some labels, and opens its page."""
    running = []

    def restart(labels=None, images=folder, **options):
        while running:
            running.pop().close()
        if labels:
            save_outside(table, "file,label\n" + "".join(f"{name},{label}\n" for name, label in labels.items()))
        running.append(serve(images, table, encoder=model_folder, **options))
        return tabs[0].open(running[0])

    yield restart
    running[0].close()
    assert tabs[0].faults + tabs[1].faults == []


def truth(name):
    return name.partition("/")[0]


def key_for(name):
    return str(CLASSES.index(truth(name)) + 1)


def test_a_folder_is_labelled_by_keys_and_corrected_by_pointing(start):
    tab = start()
    for name in CLASSES:
        tab.page.keyboard.type(f"{name}\n")
    tab.press("Escape")
    picks = tab.names()[:6]
    tab.press(*map(key_for, picks))  # faster than the server answers
    expected = {name: truth(name) for name in picks}
    assert tab.labels() == expected

    tab.press(">")
    assert tab.text("h1") == "Are these all “across”?"
    unticked, corrected, *accepted = tab.names()
    tab.tile(0).click()
    tab.tile(1).hover()
    tab.press("3", "Enter")
    expected |= dict.fromkeys(accepted, "across") | {corrected: "down"}
    assert tab.labels() == expected and unticked not in expected

    (asked,) = tab.names()
    assert "A random image" in tab.text("h1") and not tab.page.locator(".chip").count()
    tab.press(key_for(asked))
    assert f"{asked},{truth(asked)},validation" in tab.served.table.read_text()
    assert (tab.text("h1"), tab.text("#advice")) == (
        "Are these all “checks”?",
        "Answer 9 more random images for a first figure.",
    )

    tab.press("Control+z", "Control+z", "Control+z")
    assert (tab.text("h1"), list(tab.labels())) == ("Are these all “across”?", picks)

    tab.press("]")
    tab.press("-", "Shift+ArrowRight", "/")
    tab.page.keyboard.insert_text(MARKUP)
    tab.press("Enter")
    assert [name for name, label in tab.labels().items() if label == MARKUP] == tab.names()[1:3]
    assert tab.tile(1).inner_text() == MARKUP


def test_rows_that_go_missing_are_never_saved_over(start, table):
    whole = "file;label;t\r\n" + "".join(f"old/{number}.jpg;down;-3,5\r\n" for number in range(4903))
    save_outside(table, whole)
    tab = start(classes="a")
    first, second = tab.names()[:2]
    save_outside(table, whole[:95])
    tab.press("1")
    assert table.read_bytes().decode() == whole[:95] and "lacks 4,899 rows" in tab.text("#banner")
    save_outside(table, whole)  # the other program finishes
    tab.look()
    tab.look()
    tab.press("1")
    whole += f"{first};a;\r\n"
    assert table.read_bytes().decode() == whole

    save_outside(table, whole[:95])
    tab.look()
    tab.click("#restore")
    assert table.read_bytes().decode() == whole

    table.rename(table.with_name("moved.csv"))
    tab.look()
    assert tab.text("#saving") == "Not saved" and "moved" in tab.text("#banner")
    tab.click("#restore")
    tab.press("1")
    assert table.read_bytes().decode() == f"{whole}{second};a;\r\n"


def test_an_old_sheet_and_an_edit_on_purpose_both_bring_a_question(start, table):
    tab = start(SEEDS)
    sheet, first = table.read_text(), tab.names()[0]
    tab.press("1")
    tab = start()
    save_outside(table, sheet)
    tab.look()
    tab.click("#restore")
    assert tab.labels() == SEEDS | {first: "across"}

    tab.view("labelled")
    tab.press("2")
    save_outside(table, table.read_text().replace(f"{first},checks", f"{first},across"))
    tab.look()
    assert "earlier label of 1 image" in tab.text("#banner")
    tab.click("#agree")
    assert (tab.labels()[first], tab.tile(0).inner_text(), tab.text("#saving")) == (
        "across",
        "across",
        "Saved in labels.csv",
    )
    assert labels_in(table.with_name(".labels.csv.old"))[first] == "checks"


def test_tabs_leave_each_others_work_alone(start, tabs):
    tab = start(SEEDS)
    other, first = tabs[1].open(tab.served), tab.names()[0]
    tab.press("1")
    other.hit("2")  # on an image that it still shows without a label
    assert tab.labels()[first] == "across" and "changed elsewhere" in other.text("#banner")

    with tab.page.expect_popup() as duplicate:  # which inherits the tab's storage
        tab.page.evaluate("void open(location.href)")
    duplicate.value.wait_for_selector(".tile")
    assert duplicate.value.locator("#undo").is_disabled() and tab.page.locator("#undo").is_enabled()
    duplicate.value.close()

    other.view("offers")
    tab.page.get_by_label("Rename or merge across").click()
    tab.page.keyboard.type("flat\n")
    tab.settle()
    renamed = tab.labels()
    other.hit("Enter")
    assert tab.labels() == renamed and "across" not in renamed.values()
    other.look()
    assert other.text("h1") == "Are these all “flat”?"
    assert "across" not in start(classes=CLASSES).text("#classes")


HOLD_ANSWERS = """() => {
    const send = fetch, held = new Promise((resolve) => (window.release = resolve));
    window.fetch = (...given) => send(...given).then((answer) => held.then(() => answer));
}"""


def test_a_typed_name_never_acts(start):
    tab = start(SEEDS)
    tab.page.evaluate(HOLD_ANSWERS)  # so that the whole name is typed before its digit's answer arrives
    tab.page.keyboard.type("1 pear\n")
    tab.page.evaluate("release()")
    tab.press("Enter")
    for name in ("2a 1", "sun 3", "1 apple"):
        tab.page.keyboard.type(f"{name}\n")
        tab.press("Enter")
    tab.page.locator("#new-class").click()
    tab.page.keyboard.type("3\n")
    tab.settle()
    assert tab.labels() == SEEDS
    assert tab.page.locator(".give span").all_inner_texts() == [*CLASSES, "1 pear", "2a 1", "sun 3", "1 apple", "3"]


def test_a_class_that_the_pointer_has_pressed_does_not_take_the_next_key(start):
    tab = start(SEEDS)
    tab.view("unlabelled")
    expected, button = SEEDS | {tab.names()[0]: "down"}, tab.page.get_by_label("Label as down")
    tab.click(button, click_count=2)
    tab.press(" ")
    assert tab.labels() == expected

    button.hover()
    tab.page.mouse.down()
    tab.page.mouse.move(600, 5)  # letting go elsewhere takes the click back
    tab.page.mouse.up()
    tab.press(" ")
    assert tab.labels() == expected


def test_enter_and_clicks_act_only_on_what_was_seen(start):
    tab = start(SEEDS)
    tab.view("offers")
    offered = tab.names()
    tab.tile(3).hover()
    tab.page.mouse.move(100, 300, steps=8)
    tab.click(tab.page.get_by_label("Label as down"))
    assert tab.labels() == SEEDS

    tab.press("ArrowRight", "+")
    tab.hit("Enter", "Enter")
    assert tab.labels() == SEEDS | {offered[0]: "across"}
    tab.hit("Escape", "Enter")
    assert len(tab.labels()) == 7

    tab.look()
    tab.hit("Enter")
    assert tab.text("h1") == "Are these all “checks”?"
    tab.page.clock.fast_forward(600)
    tab.hit("Enter")
    tab.page.clock.fast_forward(600)
    tab.page.locator("#confirm").click()
    tab.settle()
    expected = SEEDS | dict.fromkeys(offered, "across")
    assert tab.labels() == expected

    tab.view("unlabelled")
    first, *others = tab.names()
    tab.click(tab.page.get_by_label("Label as down"), click_count=2)
    assert tab.labels() == expected | {first: "down"}
    tab.press("Control+a", "2")
    expected |= {first: "down"} | dict.fromkeys(others, "checks")
    assert tab.labels() == expected
    tab.view("labelled")
    tab.press("Control+a", "1", "Enter")  # which answers the question with no
    assert tab.labels() == expected


def test_paging_forgets_nothing_and_skips_nothing(start):
    tab = start(SEEDS)
    tab.view("unsure")
    seen = set(SEEDS)
    while True:
        seen |= set(names := tab.names())
        tab.press(*map(key_for, names[:2]))  # which reorders the view
        if tab.page.locator("#later").is_disabled():
            break
        tab.press("PageDown")
        assert not seen & set(tab.names())
    assert len(seen) == int(tab.text("#pager span").split()[-1]) + len(tab.labels()) - 2

    tab.view("offers")
    unticked = tab.names()[2]
    tab.tile(2).click()
    tab.press("]")
    tab.view("offers")
    tab.press("Enter")
    assert unticked not in tab.labels()


def test_tags_are_saved_once_confirmed_and_never_after_the_server_has_gone(start):
    tab = start(task="multilabel", classes="a,b")
    tab.view("unlabelled")
    first, second, third = tab.names()[:3]
    tab.click(tab.page.get_by_label("Label as b"))
    tab.press("1", "PageDown")
    tab.press("PageUp")
    assert not tab.served.table.exists()
    tab.press("Enter", "Enter")
    assert tab.labels() == {first: "a;b", second: "[]"}
    tab.tile(0).click()
    tab.press("1", "Escape")
    assert tab.labels()[first] == "b" and "--task multilabel" in tab.text("#command")

    tab.press("ArrowRight", "ArrowRight", "+")
    tab.served.close()
    tab.press("Enter")
    assert tab.page.locator("#zoomed").is_hidden() and "nothing more can be saved" in tab.text("#banner")
    assert tab.text("#saving") == "Not connected" and third not in tab.labels()


def test_the_figure_is_of_the_answers_that_are_offered(start, table, folder, photos, model_folder):
    def table_of(images):
        files = [file.relative_to(images).as_posix() for file in sorted(images.glob("*/*"))]
        rows = [f"{name},{truth(name)},validation\n" for name in files[::3]]
        rows += [f"{name},{truth(name)},train\n" for name in (files[1], files[-1])]
        save_outside(table, "file,label,split\n" + "".join(rows))
        return files[::3]

    # The page's own head knows only two of the three classes.
    checks = table_of(folder)
    rows = regraft.predict(model_folder, [folder / name for name in checks])
    right = sum(row.label == truth(name) for row, name in zip(rows, checks, strict=True)) / len(checks)
    assert right > 0.9
    assert abs(int(start(model=model_folder).text("#measured b")[:-1]) - 100 * right) < 4

    table.with_name(".labels.csv.copy").unlink()
    table_of(photos / "train")
    tab = start(images=photos / "train", model=model_folder)
    assert tab.page.locator("#measured").is_hidden() and "may have learnt" in tab.text("#advice")


def test_mistakes_wait_for_enough_labels_and_the_command_works_twice(start, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrong = {"down/62.png": "across"}
    tab = start(SEEDS | wrong)
    tab.view("mistakes")
    assert not tab.names()
    more = {f"{name}/{30 * place + step}.png": name for place, name in enumerate(CLASSES) for step in range(3, 20)}
    tab = start(SEEDS | wrong | more)
    assert (tab.names(":has(.guess)"), tab.tile(0).inner_text().split()) == ([*wrong], ["across", "down?"])

    os.mkdir("model")
    tab.look()
    tab.page.locator("#command").click()
    words = shlex.split(tab.page.evaluate("getSelection().toString()"))
    assert words == ["regraft", "fit", str(folder), "--labels", str(tab.served.table), "--out", "model-2"]


def test_a_phone_shows_whole_names_and_can_take_things_back(start, request):
    long = "hairline crack along the weld seam as seen from the inner side"
    tab = start(SEEDS | {"down/62.png": long})
    request.addfinalizer(lambda: tab.page.set_viewport_size({"width": 1024, "height": 700}))
    overflowing = """[document.documentElement, ...document.querySelectorAll(".give span, .chip, h1, footer, header")]
        .filter((node) => node.scrollWidth > node.clientWidth + 1).length"""
    for width in (1024, 800, 390):
        tab.page.set_viewport_size({"width": width, "height": 700})
        tab.view("labelled")
        assert tab.page.evaluate(overflowing) == 0

    tab.page.get_by_label(f"Rename or merge {long}").click()
    tab.page.keyboard.type("Down\n")
    tab.settle()
    assert tab.labels()["down/62.png"] == long
    tab.click("#asking-yes")
    assert tab.labels()["down/62.png"] == "down"
    tab.click("#clear")
    assert tab.labels() == SEEDS

    tab.view("unlabelled")
    skipped = tab.names()[0]
    tab.click("#skip")
    tab.view("skipped")
    tab.click("#clear")
    tab.view("unlabelled")
    assert tab.names()[0] == skipped


@pytest.fixture
def captions(folder, model_folder, monkeypatch):
    """Put the tiny encoder in SigLIP's place. A caption lies where the images of the class that ends it do."""
    encoder = open_encoder(FitSettings(encoder=str(model_folder)))
    extract = partial(FeatureExtractor(Inference.on("cpu")), [Branch(encoder, [POOLED])])
    stores = {name: build_store(open_images(folder / name), encoder.spec.size) for name in CLASSES}
    features = {name: F.normalize(torch.from_numpy(np.array(extract(store)[0]))) for name, store in stores.items()}
    every = torch.cat(list(features.values()))
    spread = every.T.cov() + every.var(dim=0).mean() * torch.eye(every.shape[1])
    places = {name: torch.linalg.solve(spread, own.mean(dim=0) - every.mean(dim=0)) for name, own in features.items()}
    monkeypatch.setattr(words, "SIGLIP", str(model_folder))
    monkeypatch.setattr(words, "published_file", lambda name, file: "")
    monkeypatch.setattr(words, "caption_embeddings", lambda texts: torch.stack([places[t.split()[-1]] for t in texts]))
    return places


def test_words_bring_likely_images_and_give_no_label(start, table, captions):
    assert start(words=True, classes="c1,c2").served._worker.words is None  # such names are worth no download
    table.with_name(".labels.csv.json").unlink(missing_ok=True)
    tab = start(words=True)
    tab.page.locator("#search").fill("3 stripes going down")
    tab.press("Enter")
    tab.served._worker.wait(for_all_images=True)
    tab.look()
    if tab.page.locator("#better").is_visible():
        tab.click("#better")
    assert set(map(truth, tab.names()[:12])) == {"down"}

    tab.view("start")
    tab.page.keyboard.type("checks\nacross\ndown\n")
    tab.press("Escape")
    offered = tab.names()
    assert (tab.text("h1"), list(map(truth, offered))) == ("Are these all “checks”?", ["checks"] * 12)
    assert "Guessed from the name" in tab.text("#heading") and not table.exists()
    tab.press("Enter")
    assert tab.labels() == dict.fromkeys(offered, "checks")
    assert set(map(truth, tab.names())) == {"across"}


def test_labels_overrule_names_that_mislead(start, captions):
    captions["across"], captions["down"] = captions["down"], captions["across"]
    tab = start(SEEDS, words=True)
    tab.view("offers")
    assert tab.text("h1") == "Are these all “across”?" and set(map(truth, tab.names()[:12])) == {"across"}


def test_a_failed_download_leaves_the_rest_working(start, monkeypatch):
    def offline(name, file):
        raise regraft.RegraftError("No connection.")

    monkeypatch.setattr(words, "published_file", offline)
    tab = start(SEEDS, words=True)
    tab.page.locator("#search").fill("stripes")
    tab.press("Enter")
    assert "could not be downloaded" in tab.text("#grid") and tab.page.locator("#reading").is_hidden()
    tab.view("offers")
    assert tab.names()


def test_a_random_walk_leaves_the_table_equal_to_what_was_confirmed(browser, folder, table, model_folder):
    counts = Walk(browser, folder, table, seed=0, encoder=model_folder).run(30)
    assert counts["labels changed"] and counts["questions"]
