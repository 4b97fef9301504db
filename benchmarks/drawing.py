"""A scripted user draws boxes and paints strokes, through the requests that the page makes. No browser takes part.

`boxes` counts the actions for the 20 training images of boxes/blood, against drawing every box. A drag, a right click,
a class's key and Enter are one action each. The user keeps a proposal of the right class with an IoU of 0.7, and the
count for one who is content with 0.5 stands beside that. While they correct an image, the model learns the one before.

`strokes` paints each class of an image once, and then the largest mistake five times.
"""

import base64
import io
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
import torch
from common import arguments, empty_cache, record
from PIL import Image
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_convert, box_iou

import regraft

GOOD_IOUS = (0.7, 0.5)
REPLACING_IOU = 0.4  # from which the page lets a drawn box replace a proposal
MASK_SETS, PAINTED_IMAGES, CORRECTIONS = ("streets", "cells", "steel", "cracks"), 3, 5


class User:
    def __init__(self, url: str) -> None:
        self.url = url
        self.seconds: list[tuple[float, float]] = []

    def ask(self, path: str, body: dict | None = None) -> Any:
        with urlopen(Request(self.url + path, body and json.dumps(body).encode())) as answer:
            return json.load(answer) if path.startswith("api") else answer.read()

    def state(self, image: int) -> dict:
        return self.ask(f"api/state?image={image}")

    def edit(self, image: int, **order: object) -> None:
        seen = self.state(image)["image"]["revision"]
        self.ask("api/action", {"tab": "", "do": "edit", "image": image, "seen": seen} | order)

    def open(self, image: int) -> dict | None:
        self.state(image), self.ask(f"picture/{image}")
        return self.ask(f"api/offer/{image}")

    def take_time(self) -> None:
        while (state := self.state(0))["isLearning"]:
            time.sleep(0.5)
        assert not state["failure"], state["failure"]

    @contextmanager
    def waiting(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        self.seconds.append((time.perf_counter() - wall, time.process_time() - cpu))


def summary(seconds: list[tuple[float, float]]) -> dict:
    columns = zip(("wall_seconds", "cpu_seconds"), np.transpose(seconds), strict=True)
    return {name: {"median": np.median(values), "most": values.max()} for name, values in columns}


def corrected(offered: list[dict], truth: list[dict], good_iou: float, chosen: str) -> tuple[list[dict], int, str]:
    """The boxes that the user leaves, the actions that takes, and the class that is chosen afterwards."""
    corners = (torch.tensor([own["box"] for own in each]).reshape(-1, 4).float() for each in (offered, truth))
    ious = box_iou(*(box_convert(each, "xywh", "xyxy") for each in corners)).numpy()
    ious[ious < REPLACING_IOU] = 0
    pairs = [(o, t) for o, t in zip(*linear_sum_assignment(ious, maximize=True), strict=True) if ious[o, t]]
    kept = {t: offered[o] for o, t in pairs if ious[o, t] >= good_iou and offered[o]["label"] == truth[t]["label"]}
    drawn = [own["label"] for t, own in enumerate(truth) if t not in kept]
    keys = sorted(set(drawn) - {chosen}, key=drawn.count)
    actions = len(offered) - len(pairs) + len(drawn) + len(keys) + 1
    return [kept.get(t, own) for t, own in enumerate(truth)], actions, keys[-1] if keys else chosen


def boxes(data: Path, scratch: Path) -> dict:
    folder = data / "boxes" / "blood" / "train"
    coco = json.loads((folder / "_annotations.coco.json").read_text())
    names = {each["id"]: each["name"] for each in coco["categories"]}
    files = {each["id"]: each["file_name"] for each in coco["images"]}
    truths: dict[str, list[dict]] = {name: [] for name in files.values()}
    for each in coco["annotations"]:
        truths[files[each["image_id"]]].append({"label": names[each["category_id"]], "box": each["bbox"]})

    classes, ways = list(names.values()), {"by_hand": 1.0} | {f"iou_{good}": good for good in GOOD_IOUS}
    actions, chosen = {way: [] for way in ways}, dict.fromkeys(ways, classes[0])
    started = time.process_time()
    with regraft.label(
        folder, scratch / "a.json", task="detection", classes=classes, browser=False, wait=False
    ) as page:
        user = User(page.url)
        for image in range(len(truths)):
            with user.waiting():
                offered = (user.open(image) or {}).get("boxes", [])
            truth, left = truths[user.state(image)["image"]["name"]], {}
            for way, good in ways.items():
                left[way], count, chosen[way] = corrected([] if way == "by_hand" else offered, truth, good, chosen[way])
                actions[way].append(count)
            user.take_time()
            final = [own | {"from": None, "isProposed": False} for own in left[f"iou_{GOOD_IOUS[0]}"]]
            user.edit(image, boxes=final, isFinished=True, hasProposals=False)
    return {
        "actions": actions,
        "share_of_drawing_by_hand": {way: sum(own) / sum(actions["by_hand"]) for way, own in actions.items()},
        "from_opening_to_proposals": summary(
            user.seconds[2:]
        ),  # the first two images are drawn before there is a model
        "cpu_seconds_an_image": (time.process_time() - started) / len(truths),
    }


def stroke_in(region: np.ndarray) -> dict:
    """A straight stroke along the largest part of a region, through its deepest point, that stays inside it."""
    parts = ndimage.label(region)[0]
    part = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
    depth = ndimage.distance_transform_edt(np.pad(part, 1))[1:-1, 1:-1]
    middle, radius = np.array(np.unravel_index(depth.argmax(), depth.shape)), min(4.0, depth.max() / 2)
    offsets = np.argwhere(part) - middle
    offsets = offsets[np.linalg.norm(offsets, axis=1) < max(part.shape) / 7]
    direction, ends = np.linalg.eigh(offsets.T @ offsets)[1][:, 1], []
    for sign in (1, -1):
        line = middle + sign * np.arange(max(part.shape) // 7)[:, None] * direction
        is_inside = ndimage.map_coordinates(depth, line.T, order=0) > radius
        ends.append((line[is_inside.cumprod().sum() - 1, ::-1] + 0.5).tolist())
    return {"points": ends, "radius": radius}


def strokes(data: Path, scratch: Path) -> dict:
    figures, seconds = {}, []
    for name in MASK_SETS:
        root = data / "masks" / name
        classes = (root / "classes.txt").read_text().splitlines()
        options = {"task": "segmentation", "classes": classes, "browser": False, "wait": False}
        with regraft.label(root / "train" / "images", scratch / name, **options) as page:
            user, right = User(page.url), {"one_stroke_a_class": [], "after_corrections": []}
            for image in range(PAINTED_IMAGES):
                user.open(image)
                user.take_time()
                stem = Path(user.state(image)["image"]["name"]).stem
                truth = np.asarray(Image.open(root / "train" / "masks" / f"{stem}.png"))
                present = np.unique(truth[truth < len(classes)]).tolist()
                for number in present:
                    user.edit(image, label=classes[number], **stroke_in(truth == number))
                fills = [fill_of(user.ask(f"api/offer/{image}"))]
                for _ in range(CORRECTIONS):
                    parts = [
                        (number, ndimage.label((truth == number) & (fills[-1] != number))[0]) for number in present
                    ]
                    number, part = max(parts, key=lambda pair: np.bincount(pair[1].ravel())[1:].max(initial=0))
                    stroke = stroke_in(part > 0)
                    with user.waiting():
                        user.edit(image, label=classes[number], **stroke)
                        fills.append(fill_of(user.ask(f"api/offer/{image}")))
                for own, fill in zip(right.values(), (fills[0], fills[-1]), strict=True):
                    pairs = [(truth == number, (fill == number) & (truth < len(classes))) for number in present]
                    own.append(np.mean([(wanted & got).sum() / (wanted | got).sum() for wanted, got in pairs]))
            figures[name] = {f"mean_iou_{when}": np.mean(own) for when, own in right.items()}
            seconds += user.seconds
    return figures | {"from_stroke_to_fill": summary(seconds)}


def fill_of(offer: dict) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(offer["layer"].partition(",")[2]))))


if __name__ == "__main__":
    parts = {"boxes": boxes, "strokes": strokes}
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    for part in given.parts:
        with empty_cache() as scratch:
            record(f"drawing-{part}", parts[part](given.data, scratch))
