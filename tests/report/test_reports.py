"""The reports in a real browser."""

import io

import numpy as np
import pytest
from helpers import SMALL_PROJECTOR, TINY, striped_set
from PIL import Image

import regraft

HOSTILE = ['<img src=x onerror="document.title=1">', "$\\frac{1$ {{ 7*7 }} 猫 " + "long" * 100]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("reports"), np.random.default_rng(0)
    images, labels = striped_set(12, classes=2)
    names = [HOSTILE[label] for label in np.r_[1 - labels[:2], labels[2:]]]
    regraft.fit(images, names, out=folder / "two classes", **TINY)
    noise = random.integers(0, 256, (2000, 8, 8), np.uint8)
    regraft.fit(noise, np.arange(2000) // 2, out=folder / "a thousand classes", cut="pixels", size=8)
    encoder = regraft.pretrain(images, names, out=folder / "pretrain", epochs=2, **TINY, **SMALL_PROJECTOR)
    seen = list(zip(*striped_set(5), strict=True))
    regraft.diagnose(encoder, images, names, seen=seen, out=folder / "diagnose", channels="stem:3")
    return folder


PAGES = {
    "two classes": (
        "This model gets",
        ["Which depth of the network helps most?", "Confusion matrix", "Classes", "Worst mistakes"],
    ),
    "a thousand classes": ("This model gets", ["Confusion matrix", "Classes", "Worst mistakes"]),
    "pretrain": ("After 2 epochs", ["Over the epochs"]),
    "diagnose": (
        "Cut ",
        ["Accuracy by stage", "Ranking", "Why", "Over the epochs", "Maps of the features", "Channels"],
    ),
}


def test_reports_are_self_contained_and_readable(reports, browser):
    for name, (answer, sections) in PAGES.items():
        path = reports / name / "report.html"
        assert path.stat().st_size < 5_000_000
        for scheme, width in (("light", 1100), ("dark", 390)):
            page, requests = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800}), []
            page.on("request", requests.append)
            page.goto(path.as_uri())
            assert [request.url for request in requests] == [path.as_uri()]
            assert page.inner_text("h1").startswith(answer)
            assert set(sections) <= set(page.locator("h2").all_inner_texts())
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            if width == 390:
                assert page.evaluate(
                    "[...document.querySelectorAll('.scroll')].every(t => t.scrollWidth <= t.clientWidth)"
                )
            assert page.evaluate("document.documentElement.scrollHeight") < 10_000
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            brightness = np.median(Image.open(io.BytesIO(page.screenshot())).convert("L"))
            assert brightness > 200 if scheme == "light" else brightness < 50
            ink = page.evaluate("getComputedStyle(document.body).color")
            fills = page.evaluate("[...document.querySelectorAll('svg text')].map(t => getComputedStyle(t).fill)")
            assert set(fills) == (set() if name == "a thousand classes" else {ink})  # two images a class give no curve
            if name in ("two classes", "diagnose"):
                assert all(text in page.text_content("body") for text in HOSTILE)
                assert not page.locator("[onerror]").count()
            page.close()


def test_the_first_screen_names_the_commonest_mistake_and_one_next_step(tmp_path, browser):
    images, labels = striped_set(12, classes=2)
    names = np.array(["cat", "dog"])[labels]
    test_images, test_labels = striped_set(10, classes=2, seed=1)
    test_names = np.array(["cat", "dog"])[test_labels]
    test_names[np.flatnonzero(test_labels == 1)[:3]] = "cat"  # so three of 13 cats are taken for dogs
    regraft.fit(images, names, test=list(zip(test_images, test_names, strict=True)), out=tmp_path, **TINY)
    page = browser.new_page(viewport={"width": 390, "height": 700})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.inner_text("h1") == "This model gets 85.0% of the images right."
    certainty, weakness, step = page.locator(".lead dd").all_inner_texts()
    assert "20 test images" in certainty
    assert "64% to 95%" in certainty  # Wilson's interval for 17 of 20
    assert weakness == "It takes 'cat' for 'dog' in 3 of 13 images."
    assert "--time 10m" in step
    assert page.evaluate("document.querySelector('.lead').getBoundingClientRect().bottom") < 700
    page.close()
