"""Boxes and strokes: what is saved, what `fit` reads of it, and the page in a browser."""

import base64
import io
import json
import time
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
from helpers import TINY, painted_set, save, write_scenes
from PIL import Image

import regraft
from regraft import RegraftError
from regraft.data.masks.sources import open_masks
from regraft.data.objects.sources import open_objects
from regraft.data.tables.columns import ANY_COLUMNS

BOXES, STROKES = "detection", "segmentation"
COCO = "_annotations.coco.json"


class Client:
    """Asks the server as a tab does."""

    def __init__(self, served, tab="a"):
        self.served, self.tab = served, tab

    def get(self, path, body=None):
        try:
            with urlopen(Request(self.served.url + path, body and json.dumps(body).encode())) as answer:
                return json.load(answer) if path.startswith("api") else answer.read()
        except HTTPError as error:
            with error:
                raise RegraftError(json.load(error)["error"]) from None

    def state(self, image=0):
        return self.get(f"api/state?tab={self.tab}&image={image}")

    def act(self, do, image=0, **order):
        return self.get("api/action", {"tab": self.tab, "do": do, "image": image} | order)

    def edit(self, image=0, seen=None, **order):
        return self.act("edit", image, seen=seen or self.state(image)["image"]["revision"], **order)

    def boxes(self, image=0):
        return [own | {"from": n} for n, own in enumerate(self.state(image)["image"]["drawing"]["boxes"])]

    def put(self, image, boxes, finished=True, seen=None):
        boxes = [{"from": None, "isProposed": False} | own for own in boxes]
        return self.edit(image, seen, boxes=boxes, isFinished=finished, hasProposals=False)

    def paint(self, image, label, *points, radius=2):
        return self.edit(image, label=label, points=points, radius=radius)

    def answer(self, do):
        return self.act(do, about=self.state()["question"]["about"])

    def offer(self, image):
        while self.state()["isLearning"]:
            time.sleep(0.05)
        assert not self.state()["failure"]
        return self.get(f"api/offer/{image}")


@pytest.fixture
def serve(tmp_path):
    """Starts the page, and ends the one before it. Without an encoder that exists, everything is drawn by hand."""
    with ExitStack() as stack:

        def start(task, out=None, images=tmp_path / "photos", **options):
            stack.close()
            out = out or tmp_path / ("boxes.json" if task == BOXES else "masks")
            options = {"encoder": tmp_path / "none.pt", "device": "cpu", "size": 128} | options
            page = regraft.label(images, out, task=task, browser=False, wait=False, **options)
            return Client(stack.enter_context(page))

        yield start


@pytest.fixture
def truth(tmp_path):
    images, masks = painted_set(3)
    for number, pixels in enumerate(images):
        save(tmp_path / "photos" / f"{number}.png", pixels)
    return masks


def read_boxes(page):
    found = open_objects(page.served.table.parent / "photos", page.served.table)["train"]
    return {
        item.name.rpartition("/")[2]: [(own.label, *own.box) for own in scene.annotations]
        for item, scene in zip(found.images.items, found.scenes, strict=True)
    }


def read_masks(page):
    found = open_masks(page.served.table.parent / "photos", page.served.table, ANY_COLUMNS)["train"]
    return found.classes, [found.labels(row) for row in range(len(found))]


def pixels_of(layer):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(layer.partition(",")[2]))))


def cat(*box):
    return {"label": "cat", "box": box}


def test_only_finished_images_reach_fit_and_the_rest_is_resumed(serve, truth):
    page = serve(BOXES, classes="cat")
    page.put(0, [cat(50, -4, 30, 20)])
    page.put(1, [cat(1, 2, 3, 4) | {"isProposed": True}], finished=False)
    page.put(2, [])
    assert read_boxes(page) == {"0.png": [("cat", 50, 0, 14, 16)], "2.png": []}
    page = serve(BOXES)
    assert page.get("api/state")["image"]["position"] == 1
    assert page.boxes(1)[0]["isProposed"]
    page.put(1, page.boxes(1))
    assert read_boxes(page)["1.png"] == [("cat", 1, 2, 3, 4)]
    assert "unfinished" not in page.served.table.read_text()
    assert "proposed" not in page.served.table.read_text()


def test_an_existing_coco_file_changes_only_where_it_was_edited(serve, tmp_path):
    path = write_scenes(tmp_path / "photos", 3) / COCO
    before = json.loads(path.read_text())
    before["annotations"][2] |= {"segmentation": [], "note": "é"}
    before["images"].append({"id": "x", "file_name": "gone.png"})
    path.write_text(original := json.dumps(before))
    page = serve(BOXES, path, classes="new")
    plain, outlined = page.boxes(1)
    with pytest.raises(RegraftError, match="outline"):
        page.put(1, [plain, outlined | {"box": [1, 1, 9, 9]}])
    page.put(1, [plain | {"box": [1, 1, 9, 9]}, outlined | {"label": "square"}, {"label": "new", "box": [2, 2, 5, 4]}])
    wanted = json.loads(original)
    wanted["annotations"][2] |= {"bbox": [1, 1, 9, 9], "area": 81}
    wanted["annotations"][3]["category_id"] = 0  # not the unused parent class of that name
    added = {"id": 7, "image_id": 10, "category_id": 100, "bbox": [2, 2, 5, 4], "area": 20, "iscrowd": 0}
    wanted["annotations"].append(added)
    wanted["categories"].append({"id": 100, "name": "new"})
    assert json.loads(path.read_text()) == wanted
    page.act("undo")
    assert json.loads(path.read_text()) == before | {"categories": wanted["categories"]}
    assert path.with_name(f".{COCO}.old").read_text() == original


@pytest.mark.parametrize("orientation", [3, 6])
def test_fit_finds_what_was_drawn_on_a_turned_photo(serve, tmp_path, orientation):
    stored, exif = np.zeros((40, 64, 3), np.uint8), Image.Exif()
    stored[4:16, 8:28], exif[0x0112] = 255, orientation
    save(tmp_path / "photos" / "a.jpg", stored, exif=exif)
    page = serve(BOXES, classes="cat")
    left, top, right, bottom = (
        Image.open(io.BytesIO(page.get("picture/0"))).convert("L").point(lambda v: v > 128).getbbox()
    )
    assert (left, top, right, bottom) == {3: (36, 24, 56, 36), 6: (24, 8, 36, 28)}[orientation]
    page.put(0, [cat(left, top, right - left, bottom - top)])
    found = open_objects(tmp_path / "photos", page.served.table)["train"]
    assert found.images.items[0].content() == str(tmp_path / "photos" / "a.jpg")  # which is read upright
    assert found.scenes[0].annotations[0].box == (left, top, right - left, bottom - top)
    page = serve(STROKES, classes="rest,cat")
    page.paint(0, "cat", [left + 5.5, top + 5.5], radius=0.5)
    assert np.argwhere(read_masks(page)[1][0] == 1).tolist() == [[top + 5, left + 5]]


def test_boxes_that_another_tool_drew_on_an_unturned_photo_are_shown_on_it(serve, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    save(tmp_path / "photos" / "a.jpg", np.zeros((40, 64, 3), np.uint8), exif=exif)
    images = [{"id": 1, "file_name": "a.jpg", "width": 64, "height": 40}]
    (tmp_path / "boxes.json").write_text(json.dumps({"images": images, "categories": []}))
    assert Image.open(io.BytesIO(serve(BOXES).get("picture/0"))).size == (64, 40)


@pytest.mark.parametrize("task", [BOXES, STROKES])
def test_nothing_is_saved_over_other_work_unasked(serve, truth, task):
    def draw(page, x, seen=None):
        if task == BOXES:
            return page.put(0, [cat(x, 1, 5, 5)], seen=seen)
        return page.edit(0, seen, label="cat", points=[[x, 5]], radius=2)

    page = serve(task, classes="rest,cat")
    path, other = page.served.table / ("" if task == BOXES else "0.png"), Client(page.served, "b")
    seen = draw(page, 5)["image"]["revision"]
    first = path.read_bytes()
    draw(other, 20)
    second = path.read_bytes()
    for stale in (lambda: draw(page, 30, seen), lambda: page.act("undo")):
        with pytest.raises(RegraftError, match="changed elsewhere"):
            stale()
    assert path.read_bytes() == second

    path.write_bytes(second[:40])  # a program that is still writing
    with pytest.raises(RegraftError, match="Answer the question"):
        draw(page, 30)
    page = serve(task)
    page.answer("restore")
    assert path.read_bytes() == second
    assert path.with_name(f".{path.name}.old").read_bytes() == second[:40]

    path.write_bytes(first)
    assert page.answer("agree")["image"]["revision"] == seen
    path.unlink()
    assert "moved or deleted" in page.state()["question"]["text"]
    page.answer("restore")
    assert path.read_bytes() == first


def test_strokes_alone_are_stored_until_the_fill_is_accepted(serve, truth, model_folder):
    page = serve(STROKES, classes="background,disc,2 <bar>", encoder=model_folder)
    assert page.offer(0) is None
    for number, name in enumerate(["background", "disc", "2 <bar>"]):
        places = np.argwhere(truth[0] == number)[:, ::-1] + 0.5
        for place in places[:: len(places) // 6].tolist():
            page.paint(0, name, place, radius=0.5)
    classes, (strokes,) = read_masks(page)
    assert classes == ("background", "disc", "2 <bar>")
    assert 18 <= (strokes < 255).sum() <= 21
    assert (strokes == truth[0])[strokes < 255].all()
    assert (pixels_of(page.offer(1)["layer"]) == truth[1]).mean() > 0.85  # from the other image's strokes
    fill = page.offer(0)
    assert (pixels_of(fill["layer"]) == truth[0]).mean() > 0.9
    assert page.edit(0, layer=fill["layer"], names=fill["names"])["image"]["drawing"]["isFinished"]
    np.testing.assert_array_equal(read_masks(page)[1][0], np.where(strokes < 255, strokes, pixels_of(fill["layer"])))
    page.act("undo")
    np.testing.assert_array_equal(read_masks(page)[1][0], strokes)
    assert page.edit(0)["done"] == 0
    assert not (page.served.table / "0.png").exists()


def test_a_model_fills_in_before_any_stroke_and_a_stroke_overrules_it(serve, truth, tmp_path, model_folder):
    photos = sorted((tmp_path / "photos").iterdir())
    model = regraft.fit(photos, list(truth), cut="layer1", cached_views=6, epochs=2, **TINY | {"size": 64})
    page, own = serve(STROKES, model=model, encoder=model_folder, classes="2"), model.predict(photos[:1])[0].mask
    assert (pixels_of(page.offer(0)["layer"]) == np.array([1, 2, 0])[own]).mean() > 0.9
    page.act("add", name="new")
    y, x = np.argwhere(truth[0] == 1).mean(axis=0)
    page.paint(0, "new", [x, y], radius=5)
    is_new = pixels_of(page.offer(0)["layer"]) == 3
    assert is_new[truth[0] == 1].mean() > 0.5
    assert is_new[truth[0] == 0].mean() < 0.05


def test_finished_images_teach_the_proposals_and_enter_saves_those_shown(serve, tmp_path, model_folder, browser):
    scenes = open_objects(write_scenes(tmp_path / "photos", 3))["train"].scenes
    page = serve(BOXES, classes="square,<triangle>,unfinished", encoder=model_folder, size=96)
    page.put(1, [{"label": "unfinished", "box": own.box} for own in scenes[1].annotations], finished=False)
    assert page.offer(0) is None
    page.put(2, [{"label": own.label, "box": own.box} for own in scenes[2].annotations])
    proposed = sorted((own["label"], *own["box"]) for own in page.offer(0)["boxes"])
    wanted = sorted((own.label, *own.box) for own in scenes[0].annotations)
    assert [own[0] for own in proposed] == ["<triangle>", "square"]
    np.testing.assert_allclose([own[1:] for own in proposed], [own[1:] for own in wanted], atol=8)
    tab = Canvas(browser, page)
    tab.wait("#advice", "2 proposals")
    assert read_boxes(page).keys() == {"2.png"}
    tab.look()
    tab.page.keyboard.press("Enter")
    tab.wait("h1", "1.png")
    np.testing.assert_allclose([own[1:] for own in sorted(read_boxes(page)["0.png"])], [own[1:] for own in proposed])


def test_a_model_proposes_the_boxes_that_it_predicts(serve, tmp_path):
    photos = write_scenes(tmp_path / "photos", 2)
    model = regraft.fit(photos, head="light", cached_views=4, epochs=2, **TINY | {"size": 96})
    predicted = [{"label": row["label"], "box": row["bbox"]} for row in model.predict(photos / "0.png")]
    assert predicted
    assert serve(None, tmp_path / "a.json", model=model).offer(0)["boxes"] == predicted


def test_existing_masks_keep_their_name_scale_numbers_and_mode(serve, truth, tmp_path):
    half = truth[0][::2, ::2] * 2
    path = save(tmp_path / "masks" / "0_mask.png", half)
    (tmp_path / "masks" / "classes.txt").write_text("# mine\n0 rest\n2 disc\n4 bar")
    page = serve(STROKES, classes="Disc,new")
    page.paint(0, "new", [3, 3], radius=1)
    half[1, 1] = 5
    with Image.open(path) as mask:
        assert mask.mode == "L"
        np.testing.assert_array_equal(mask, half)
    assert (tmp_path / "masks" / "classes.txt").read_text() == "# mine\n0 rest\n2 disc\n4 bar\n5 new\n"


def test_masks_inside_the_photos_are_no_photos_and_namesakes_get_none(serve, truth, tmp_path):
    save(tmp_path / "photos" / "2.jpg", truth[0])
    serve(STROKES, tmp_path / "photos" / "mine", classes="a,b").paint(0, "a", [3, 3])
    page = serve(STROKES, tmp_path / "photos" / "mine")
    assert (page.state()["count"], page.state()["done"]) == (4, 1)
    assert "another name" in page.state(2)["image"]["fault"]


@pytest.mark.parametrize(
    ("task", "out", "files", "message"),
    [
        (BOXES, "a.csv", {}, "ends in .json"),
        (BOXES, "a.json", {"a.json": "[1]"}, "not a whole COCO file"),
        (BOXES, "a.json", {"a.json": '{"images": [{"id": 1, "file_name": "x"}], "categories": []}'}, "another --out"),
        (STROKES, "a.json", {}, "Name a folder"),
        (STROKES, "photos", {}, "holds the photos"),
        (STROKES, "m", {"m/0.png": 1}, "no classes.txt"),
        (STROKES, "m", {"m/0.png": 255, "m/classes.txt": "rest\ncrack"}, "not plain class numbers"),
    ],
)
def test_an_output_that_cannot_be_continued_is_refused(serve, truth, tmp_path, task, out, files, message):
    for name, content in files.items():
        if isinstance(content, str):
            (tmp_path / name).write_text(content)
        else:
            save(tmp_path / name, (truth[0] == 1).astype(np.uint8) * content)
    with pytest.raises(RegraftError, match=message):
        serve(task, tmp_path / out)


class Canvas:
    """A tab, whose clock moves only when the person is said to look, and whose points are the image's pixels."""

    def __init__(self, browser, client, **options):
        self.client, self.page = client, browser.new_context(**options).new_page()
        self.faults = []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.clock.install(time=0)
        self.page.clock.pause_at(3600)
        self.page.goto(client.served.url)
        self.wait("#position", "1", "value")

    def wait(self, selector, start, field="textContent"):
        """Wait until the element is visible and its `field` begins with `start`. A hidden element can hold text too."""
        script = """([selector, start, field]) => {
            const element = document.querySelector(selector);
            return element.checkVisibility() && element[field].startsWith(start);
        }"""
        self.page.wait_for_function(script, arg=[selector, start, field], polling=10)

    def look(self):
        self.wait("#saving", "Saved")
        self.page.clock.fast_forward(500)

    def wait_for_the_last_fill(self):
        """One that arrives later would rightly have to be looked at again."""
        self.client.offer(0)
        state = self.client.state()
        self.page.evaluate("import('./state.js').then((module) => { window.shown = module.page; })")
        while self.page.evaluate("shown.image.offerKey") != f"{state['generation']} {state['image']['revision']}":
            self.page.clock.fast_forward(1000)

    def at(self, x, y):
        frame, (width, height) = self.page.locator("canvas").bounding_box(), self.client.state()["image"]["size"]
        scale = min((frame["width"] - 20) / width, (frame["height"] - 20) / height)
        middle = frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2
        return middle[0] + (x - width / 2) * scale, middle[1] + (y - height / 2) * scale

    def drag(self, start, end):
        self.page.mouse.move(*self.at(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self.at(*end))
        self.page.mouse.up()

    def boxes(self, image=0):
        self.look()
        return [(own["label"], *map(round, own["box"])) for own in self.client.boxes(image)]


def test_boxes_are_drawn_moved_resized_relabelled_and_deleted_in_a_browser(serve, truth, browser):
    tab = Canvas(browser, client := serve(BOXES, classes="cat"), viewport={"width": 1000, "height": 600})
    keys = tab.page.keyboard
    tab.drag((30, 30), (10, 10))
    tab.drag((15, 15), (70, 25))  # it starts inside the first, and ends outside the image
    assert tab.boxes() == [("cat", 10, 10, 20, 20), ("cat", 15, 15, 49, 10)]
    tab.page.mouse.click(*tab.at(50, 20), button="right")
    tab.page.mouse.click(*tab.at(20, 20))
    tab.drag((20, 20), (25, 22))
    tab.drag((35, 32), (40, 40))
    keys.type("x<b>1\n")
    tab.page.wait_for_selector("#classes li:nth-child(2) [aria-pressed=true]")
    assert tab.boxes() == [("x<b>1", 15, 12, 25, 28)]
    keys.press("Enter")
    tab.wait("h1", "1.png")
    keys.press("Enter")  # the next image has not been seen
    tab.wait("#toast", "Nothing was saved")
    assert read_boxes(client).keys() == {"0.png"}
    keys.press("Control+z")
    tab.wait("h1", "0.png")
    assert client.state()["done"] == 0

    keys.press("+")  # by half, about the middle
    tab.drag((32, 24), (47, 39))
    assert tab.boxes()[1] == ("x<b>1", 32, 24, 10, 10)
    client.served.close()
    tab.page.keyboard.press("]")
    tab.page.keyboard.press("Delete")
    tab.wait("#banner span", "The server has stopped")
    assert tab.page.inner_text("#confirm span") == "Finish with 2 boxes"
    assert not tab.faults


def test_strokes_are_painted_and_zoomed_by_touch_on_a_phone(serve, truth, browser, model_folder):
    client = serve(STROKES, classes="rest,disc", encoder=model_folder)
    tab = Canvas(browser, client, viewport={"width": 390, "height": 700}, has_touch=True)
    screen = tab.page.context.new_cdp_session(tab.page)

    def touch(*moments):
        """It is a flick however slow the machine, as Chromium is apt to swallow the tap that follows one."""
        places = [[dict(zip("xy", tab.at(*point), strict=True)) for point in points] for points in (*moments, [])]
        now = time.time()
        for step, kind in enumerate(("touchStart", "touchMove", "touchEnd")):
            event = {"type": kind, "touchPoints": places[step], "timestamp": now + step / 200}
            screen.send("Input.dispatchTouchEvent", event)

    touch([(5, 5.5)], [(20, 5.5)])
    tab.page.tap("#classes li:nth-child(2) button")
    tab.page.wait_for_selector("#classes li:nth-child(2) [aria-pressed=true]")
    touch([(27, 24), (37, 24)], [(22, 24), (42, 24)])  # twice as large, and no stroke
    touch([(12, 45)], [(52, 45)])
    tab.wait("#advice", "Paint where the fill is wrong")
    (strokes,) = read_masks(client)[1]
    assert (strokes[5, 5:20] == 0).all()
    assert (strokes[34, 23:41] == 1).all()
    assert (strokes[8:32] == 255).all()
    tab.wait_for_the_last_fill()
    tab.look()
    tab.page.tap("#confirm")
    tab.wait("h1", "1.png")
    assert read_masks(client)[1][0].max() == 1
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 390
    assert not tab.faults
