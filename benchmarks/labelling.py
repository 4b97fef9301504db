"""Measure `regraft label`: what a simulated user gains over labelling at random, and how soon the page answers.

The part `names` counts the actions to ten labels a class, with and without the help of the classes' names.
The part `walk` is the tests' random walk, made longer. Neither is timed, and nor is `user`.
The parts `start` and `scale` are, so they need a quiet machine, and Chromium.
"""

import io
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from common import TASKS, arguments, as_files, empty_cache, over_seeds, record, revealed
from playwright.sync_api import Page, sync_playwright

import regraft
from regraft.core.allocator import keep_freed_memory
from regraft.core.csv_output import save_table
from regraft.web.labelling.views import Views

ACTIONS = 60
CLASS_KEYS = 10
LABELS_A_CLASS = 10
HABITS = ("corrects", "unticks")
SCALE_IMAGES, SCALE_LABELS = 20_000, 2000
TIMED_ACTIONS = 12


class OutOfActionsError(Exception):
    pass


class User:
    """Knows every image's class, and pays one action for each key or click that the page would need.

    One who `corrects` points at each wrong image of an offer and presses its class's key. The other only unticks it.
    """

    def __init__(self, page, truth: dict[str, str], corrects: bool = True, is_small: bool = False) -> None:
        self.session, self.worker = page._session, page._worker
        self.truth = [truth[name] for name in self.session.folder.names]
        self.classes = self.session.snapshot.classes
        self.corrects = corrects
        self.is_small = is_small
        self.actions, self.most_actions = 0, ACTIONS

    def work(self) -> None:
        self.start()
        while any(self.screen("offers", name) for name in self.classes):
            for name in self.classes:
                self.take_offer(name)

    def fill_every_class(self) -> int:
        """Return the actions until each class has enough labels to learn from. Full classes' offers are passed over."""
        self.most_actions, turn = 10_000, 0
        if not self.offered():  # or else the page has gone to the offers by itself
            self.start()
        while short := self.short():
            in_turn = sorted(self.offered(), key=lambda name: (self.classes.index(name) - turn) % len(self.classes))
            if name := next((name for name in in_turn if name in short), None):
                self.pay(name != in_turn[0])  # a click on its offers
                self.take_offer(name)
                turn = self.classes.index(name) + 1
            else:
                self.pay(1)  # the tab
                if not (images := self.screen("start")):
                    break  # the rest of a class is among the random images
                for image in images:
                    self.label_each([image])
                    if self.truth[image] in short:
                        break
        return self.actions

    def short(self) -> set[str]:
        snapshot = self.session.snapshot
        sizes = Counter(names[0] for image, names in snapshot.labels.items() if not snapshot.is_held_out[image])
        there = Counter(
            name for name, is_held_out in zip(self.truth, snapshot.is_held_out, strict=True) if not is_held_out
        )
        return {name for name in self.classes if sizes[name] < min(LABELS_A_CLASS, there[name])}

    def offered(self) -> list[str]:
        return [name for name in self.classes if self.screen("offers", name)]

    def start(self) -> None:
        """Label the first screen until every class has come up."""
        unseen = set(self.classes)
        for image in self.screen("start"):
            if not unseen:
                self.pay(1)  # the key >; after a whole screen, the page goes to the offers by itself
                break
            self.label_each([image])
            unseen.discard(self.truth[image])
        else:
            self.answer_checks()

    def take_offer(self, name: str) -> None:
        offered = self.screen("offers", name)
        if not offered:
            return
        right = [image for image in offered if self.truth[image] == name]
        wrong = [image for image in offered if self.truth[image] != name]
        if self.corrects:
            for image in wrong:
                # A class without a key takes a click on it, after a click on the image that fixes the cursor.
                self.pay(self.classes.index(self.truth[image]) >= CLASS_KEYS)
                self.label_each([image])
        else:
            self.pay(len(wrong))
        self.pay(1)  # Enter
        self.session.accept("", name, {image: [name] for image in right}, [] if self.corrects else wrong)
        self.answer_checks()

    def answer_checks(self) -> None:
        self.label_each(self.screen("check")[: self.session.checks_due])

    def label_each(self, images: list[int]) -> None:
        for image in images:
            self.pay(1)  # the class's key, or a click on it; the cursor moves on by itself
            self.session.label("", {image: [self.truth[image]]})

    def screen(self, view: str, name: str = "") -> list[int]:
        self.worker.wait(for_all_images=True)
        return [tile["id"] for tile in Views(self.session, self.worker, self.is_small).grid(view, name)["tiles"]]

    def pay(self, actions: int) -> None:
        if self.actions + actions > self.most_actions:
            raise OutOfActionsError
        self.actions += actions


def copied(files: list, labels: list[str], folder: Path, seed: int, random: np.random.Generator) -> dict[str, str]:
    """Return the class of each copy by its name. The page's random order follows from the names, so they are new."""
    folder.mkdir()
    truth = {}
    for number, file, label in zip(random.permutation(len(files)), files, labels, strict=True):
        truth[Path(shutil.copy(file, folder / f"{seed}-{number}{Path(file).suffix}")).name] = label
    return truth


def opened(folder: Path, table: Path, labels: list[str], words: bool):
    with redirect_stdout(io.StringIO()):
        return regraft.label(folder, table, classes=sorted(set(labels)), words=words, browser=False, wait=False)


def actions_by_arm(task: Path, seed: int) -> dict[str, int]:
    """Offers by name are half a grid, so one arm has that alone."""
    files, labels = revealed(task)
    if len(files) < LABELS_A_CLASS * len(set(labels)):
        files = sorted(task.glob("t*/*/*"))  # its training and test images are more
        labels = [file.parent.name for file in files]
    actions = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "photos")
        truth = copied(files, labels, folder, seed, np.random.default_rng(seed))
        for arm in ("without_words", "half_grids", "words"):
            with opened(folder, Path(scratch, f"{arm}.csv"), labels, words=arm == "words") as page:
                actions[arm] = User(page, truth, is_small=arm == "half_grids").fill_every_class()
                assert not page._worker.failure and not (page._worker.words and page._worker.words.failure)
    return actions


def names(data: Path, seeds: int, kept: Path) -> dict[str, object]:
    """Each run has a process of its own, as the encoders' memory is not all given back."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:

        def measure(task: str, seed: int) -> dict[str, int]:
            return pool.submit(actions_by_arm, data / "tasks" / task, seed).result()

        return {task: over_seeds(partial(measure, task), range(seeds), str(kept / task)) for task in TASKS}


def one_user(task: Path, scored_on: str, seed: int, scratch: Path) -> dict[str, float]:
    """Return the accuracy of the default `fit` on each user's table, and on as many random labels as actions."""
    files, labels = revealed(task)
    if scored_on == "test":
        more = sorted((task / "train").glob("*/*"))
        files, labels = files + list(map(str, more)), labels + [file.parent.name for file in more]
    random, folder = np.random.default_rng(seed), scratch / "photos"
    truth = copied(files, labels, folder, seed, random)
    picks = random.choice(len(files), ACTIONS, replace=False)
    at_random = regraft.fit([files[pick] for pick in picks], [labels[pick] for pick in picks])
    figures = {"random": regraft.evaluate(at_random, task / scored_on).accuracy}
    for habit in HABITS:
        table = scratch / f"{habit}.csv"
        with opened(folder, table, labels, words=False) as page, suppress(OutOfActionsError):
            User(page, truth, corrects=habit == "corrects").work()
        figures[habit] = regraft.evaluate(regraft.fit(folder, table), task / scored_on).accuracy
        figures[f"{habit}_labels"] = len(page._session.snapshot.labels)
    return figures


def user(data: Path, scored_on: str, seeds: int) -> dict[str, object]:
    runs: dict[str, list[dict[str, float]]] = {task: [] for task in TASKS}
    for task in TASKS:
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as scratch:
                runs[task].append(one_user(data / "tasks" / task, scored_on, seed, Path(scratch)))
            print(task, seed, runs[task][-1], flush=True)
    gains = {
        habit: np.mean([[run[habit] - run["random"] for run in own] for own in runs.values()], axis=0).tolist()
        for habit in HABITS
    }
    means = {task: {key: np.mean([run[key] for run in own]) for key in own[0]} for task, own in runs.items()}
    return {"scored_on": scored_on, "gain_by_seed": gains, "means": means, "runs": runs}


@contextmanager
def browser_tab() -> Iterator[Page]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(bypass_csp=True)


@contextmanager
def served(*command: object) -> Iterator[tuple[str, int]]:
    """Run Python with these arguments, and yield the address that it prints and its process id."""
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process.pid
        finally:
            process.send_signal(signal.SIGINT)


def start(data: Path) -> dict[str, float]:
    """Return the seconds from the command to a whole screen of images, and to the first features."""
    with empty_cache() as scratch, browser_tab() as tab:
        started = time.perf_counter()
        flags = ["--out", scratch / "labels.csv", "--no-browser"]
        with served("-m", "regraft", "label", data / "tasks/flowers/unlabelled", *flags) as (url, _):
            tab.goto(url)
            tab.wait_for_function(
                "[...document.querySelectorAll('.tile img')].filter(i => i.naturalWidth).length == 24"
            )
            first_images = time.perf_counter() - started
            while not tab.request.get(f"{url}api/state").json()["hasFeatures"]:
                time.sleep(0.25)
            return {"first_images_seconds": first_images, "first_picks_seconds": time.perf_counter() - started}


# From a key to the frame that shows its result: the saved count, or the next offer in place of this one.
TIMED_KEY = """([key, watched]) => new Promise((resolve) => {
    const read = () => watched == "count" ? document.querySelector("#progress b").textContent
                                          : document.querySelector(".tile").title;
    const before = read(), started = performance.now();
    document.querySelector("#grid").dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    const look = () => read() == before ? requestAnimationFrame(look) : resolve((performance.now() - started) / 1000);
    look();
})"""


def walk(seeds: int, steps: int) -> dict[str, object]:
    """Return how often each kind of step was taken. It stops if the table ever differs from what was confirmed."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from helpers import TINY, write_classes
    from web.walk import Walk

    counts: Counter[str] = Counter()
    with empty_cache() as scratch, browser_tab() as tab, redirect_stdout(io.StringIO()):
        regraft.fit(write_classes(scratch / "train", 6), out=scratch / "model", **TINY)
        folder = write_classes(scratch / "photos", 100, seed=1)
        for seed in range(seeds):
            table = scratch / f"{seed}.csv"
            counts += Walk(tab.context.browser, folder, table, seed, encoder=scratch / "model").run(steps)
    return {"seeds": seeds, "steps": steps, "counts": counts}


def scale(data: Path) -> dict[str, object]:
    """Return the page's answering times and the server's peak memory, with many images and labels."""
    with empty_cache() as scratch, browser_tab() as tab:
        folder = as_files(data / "cifar100/train.parquet", SCALE_IMAGES // 100, scratch / "photos")
        rows = [(f"{file.parent.name}/{file.name}", file.parent.name, "train") for file in sorted(folder.glob("*/*"))]
        save_table(scratch / "labels.csv", ("file", "label", "split"), rows[:: SCALE_IMAGES // SCALE_LABELS])
        with served(__file__, scratch, "--parts", "stand-in") as (url, process_id):
            tab.set_default_timeout(600_000)
            tab.goto(url)

            def seconds(key: str, watched: str) -> float:
                tab.wait_for_selector("#grid[aria-busy=false] .tile")
                tab.wait_for_function("[...document.images].every(image => image.complete)")
                time.sleep(1.1)  # the page takes no key for a screen that has only just appeared
                return tab.evaluate(TIMED_KEY, [key, watched])

            labelling = [seconds("1", "count") for _ in range(TIMED_ACTIONS)]
            offers = []
            while len(offers) < TIMED_ACTIONS:
                if tab.get_attribute("#grid", "data-view") == "offers":
                    took = seconds("Enter", "tile")
                    if tab.get_attribute("#grid", "data-view") == "offers":
                        offers.append(took)
                else:
                    seconds("1" if tab.get_attribute("#grid", "data-view") == "check" else ">", "tile")
            peak = next(line for line in Path(f"/proc/{process_id}/status").read_text().splitlines() if "VmHWM" in line)
    return {
        "images": SCALE_IMAGES,
        "labels": SCALE_LABELS,
        "action_seconds": {"median": np.median(labelling), "worst": max(labelling)},
        "new_offers_seconds": {"median": np.median(offers), "worst": max(offers)},
        "peak_gigabytes": int(peak.split()[1]) * 1024 / 1e9,
    }


def serve_with_stand_in(scratch: Path) -> None:
    """Serve the page with the default encoder loaded, but with random projections of the pixels as its features.

    They have the real features' shapes, which is all that the timed work depends on. Real ones take many minutes.
    """
    keep_freed_memory()  # as the command does
    projection = np.random.default_rng(0).standard_normal((3 * 8 * 8, 4096), np.float32)

    def features(self, branches, store):
        pixels = store.take(np.arange(len(store)))[:, :: store.side // 8, :: store.side // 8]
        values = np.sin(pixels.reshape(len(store), -1).astype(np.float32) @ projection / 2000)
        ends = np.cumsum([shape[0] for shape in branches[0].shapes])
        return np.split(values, ends, axis=1)[:-1]

    with mock.patch("regraft.features.extraction.FeatureExtractor.__call__", features):
        with redirect_stdout(io.StringIO()):
            page = regraft.label(scratch / "photos", scratch / "labels.csv", size=56, browser=False, wait=False)
        with page, suppress(KeyboardInterrupt):
            page._worker.wait(for_all_images=True)
            print(page.url, flush=True)
            time.sleep(3600)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=("user", "names", "walk", "start", "scale", "stand-in"), default=["user"]
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs/labelling"), help="keeps the finished runs of `names`")
    parser.add_argument("--steps", type=int, default=150, help="of each random walk")
    parser.add_argument("--scored-on", choices=("train", "test"), default="test", help="train is for development")
    given = parser.parse_args()
    if "stand-in" in given.parts:  # the server of the part `scale`
        serve_with_stand_in(given.data)
    if "user" in given.parts:
        record("labelling-user", user(given.data, given.scored_on, given.seeds))
    if "names" in given.parts:
        record("labelling-names", names(given.data, given.seeds, given.runs))
    if "walk" in given.parts:
        record("labelling-walk", walk(given.seeds, given.steps))
    if "start" in given.parts:
        record("labelling-start", start(given.data))
    if "scale" in given.parts:
        record("labelling-scale", scale(given.data))
