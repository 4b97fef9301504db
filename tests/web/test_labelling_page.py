"""The labelling page in a real browser."""

import csv
import re

import pytest
from helpers import CLASSES, write_classes
from playwright.sync_api import expect

import regraft

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


class Tab:
    def __init__(self, browser, served):
        self.served = served
        self.page = browser.new_page(viewport={"width": 1024, "height": 700})
        self.faults = []
        self.page.on("pageerror", self.faults.append)
        self.page.on("request", lambda sent: sent.url.startswith(served.url) or self.faults.append(sent.url))
        self.page.goto(served.url)
        self.settle()

    def settle(self):
        self.page.wait_for_selector("body:has(#saving.saved) #grid[aria-busy=false]", state="attached")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.settle()

    def type(self, text):
        self.page.keyboard.insert_text(text)
        self.press("Enter")

    def names(self):
        return self.page.locator(".tile").evaluate_all("tiles => tiles.map(tile => tile.title)")

    def rows(self):
        with self.served.table.open(encoding="utf-8", newline="") as file:
            return {name: (label, split) for name, label, split in list(csv.reader(file))[1:]}


@pytest.fixture
def open_tab(browser, tmp_path, model_folder):
    tabs = []

    def start(**options):
        folder = write_classes(tmp_path / "photos", 14, seed=5)
        options |= {"encoder": model_folder, "device": "cpu", "browser": False, "wait": False}
        served = regraft.label(folder, tmp_path / "labels.csv", **options)
        served._worker.wait(for_all_images=True)
        tabs.append(Tab(browser, served))
        return tabs[-1]

    yield start
    for tab in tabs:
        tab.page.close()
        tab.served.close()
        assert tab.faults == []


def truth(name):
    return name.partition("/")[0]


def key_for(name):
    return str(CLASSES.index(truth(name)) + 1)


def test_a_folder_is_labelled_by_keys_and_corrected_by_pointing(open_tab):
    tab = open_tab()
    page = tab.page
    tab.press("n")
    for name in CLASSES:
        tab.type(name)
    picks = tab.names()[:6]
    tab.press(*map(key_for, picks))  # faster than the server answers
    expected = {name: (truth(name), "train") for name in picks}
    assert tab.rows() == expected

    tab.press("o")
    expect(page.locator("h1")).to_have_text("Are these all “across”?")
    unticked, corrected, *accepted = tab.names()
    page.wait_for_function("() => [...document.images].every(image => image.complete)")
    tab.press(" ", "ArrowRight", "3", "Enter")
    expected |= dict.fromkeys(accepted, ("across", "train")) | {corrected: ("down", "train")}
    assert tab.rows() == expected and unticked not in expected

    expect(page.locator("h1")).to_contain_text("A random image")
    (asked,) = tab.names()
    expect(page.locator(".chip")).to_have_count(0)
    tab.press(key_for(asked))
    assert tab.rows() == expected | {asked: (truth(asked), "validation")}
    expect(page.locator("h1")).to_have_text("Are these all “checks”?")
    expect(page.locator("#advice")).to_contain_text("On 1 random image.")

    tab.press("u", "u", "u")
    expect(page.locator("h1")).to_have_text("Are these all “across”?")
    assert list(tab.rows()) == picks

    pointed, clicked = tab.names()[2:4]
    page.locator(".tile").nth(2).hover()
    tab.press("2")
    page.locator(".tile").nth(3).click()
    page.mouse.move(100, 400, steps=8)
    page.get_by_label("Label as down").click()
    tab.settle()
    assert (tab.rows()[pointed][0], tab.rows()[clicked][0], len(tab.rows())) == ("checks", "down", 8)

    tab.press("]")
    tab.press("s", "Shift+ArrowRight", "/")
    selected = tab.names()[1:3]
    tab.type(MARKUP)
    assert [name for name, (label, _) in tab.rows().items() if label == MARKUP] == selected
    expect(page.locator(".chip.given").first).to_have_text(MARKUP)
    expect(page.locator("nav")).to_contain_text("Skipped1")
    assert page.evaluate("document.documentElement.scrollWidth") == 1024

    page.get_by_label(f"Rename or merge {MARKUP}").press("Enter")
    tab.type("down")
    expect(page.locator("#classes li")).to_have_count(3)
    assert {tab.rows()[name][0] for name in selected} == {"down"}
    tab.press("z")
    expect(page.locator("#zoomed img")).to_have_js_property("naturalWidth", 1600)


def test_tags_are_saved_once_confirmed_and_never_after_the_server_has_gone(open_tab):
    tab = open_tab(task="multilabel", classes="a,b")
    page = tab.page
    first, second, third = tab.names()[:3]
    page.get_by_label("Label as b").click()
    tab.press("1")
    assert not tab.served.table.exists()
    tab.press("Enter", "Enter")
    assert tab.rows() == {first: ("a;b", "train"), second: ("", "train")}
    page.locator(".tile").first.click()
    tab.press("1", "Escape")
    assert tab.rows()[first] == ("b", "train")
    expect(page.locator("#command")).to_have_text(re.compile("--labels .* --task multilabel"))

    page.locator(".tile").nth(2).click()
    tab.served.close()
    page.keyboard.press("1")
    page.keyboard.press("Enter")
    expect(page.locator("#banner")).to_contain_text("nothing more can be saved")
    expect(page.locator("#saving")).to_have_text("Not connected")
    expect(page.locator(".tile").nth(2).locator(".given")).to_have_count(0)
    assert third not in tab.rows()
