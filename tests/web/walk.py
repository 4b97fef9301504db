"""A random walk over the labelling page, after each step of which the table must hold just what was confirmed.

What is expected comes from what the screen showed before each key or click, and never from the server.
"""

import csv
import io
import random
from collections import Counter

from web.tabs import Tab, labels_in, save_outside, serve

VIEWS = ("start", "offers", "offers", "unsure", "check", "unlabelled", "labelled", "mistakes")
SCREEN = """() => ({
    view: grid.dataset.view,
    offered: document.querySelector("#filter").value,
    isZoomed: zoomed.open,
    classes: [...document.querySelectorAll(".give span")].map((name) => name.textContent),
    tiles: [...grid.querySelectorAll(".tile")].map((tile) => ({
        name: tile.title,
        isFramed: tile.classList.contains("cursor"),
        isTicked: tile.ariaSelected == "true",
        guess: tile.querySelector(".given") ? null : tile.querySelector(".guess")?.textContent.slice(0, -1),
    })),
})"""
WEIGHTS = {"key": 5, "click_class": 2, "enter": 4, "remove": 1, "undo": 2, "move": 5, "turn": 4, "type_name": 1}
WEIGHTS |= {"rename": 1, "other_tab": 2, "restart": 1, "edit": 2, "open_sheet": 1, "save_sheet": 2, "damage": 1}


class Walk:
    def __init__(self, browser, folder, table, seed, **options):
        self.random, self.table = random.Random(seed), table
        self.start = lambda: serve(folder, table, **options)
        files = [min(own.iterdir()) for own in sorted(folder.iterdir())]
        self.expected = {f"{file.parent.name}/{file.name}": file.parent.name for file in files}
        self.own_rows = list(self.expected)
        rows = (f"{name};{label};-3,5\r\n" for name, label in self.expected.items())
        save_outside(table, "file;label;note\r\n" + "".join(rows))
        self.served = self.start()
        self.tabs = [Tab(browser).open(self.served) for _ in range(2)]
        self.last = {}  # by tab, the labels before and after its last action, if that gave any
        self.sheet = None  # the text that a spreadsheet has open, and its labels
        self.counts = Counter()

    @property
    def tab(self):
        return self.tabs[0]

    def run(self, steps):
        """Take the steps, and return how often each kind was taken, and how many labels changed."""
        try:
            for number, step in enumerate(self.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=steps)):
                before = dict(self.expected)
                self.tab.look()
                self.screen = self.tab.page.evaluate(SCREEN)
                getattr(self, step)()
                assert labels_in(self.table, ";") == self.expected, (number, step, self.screen)
                assert [row[2] for row in self.rows() if row[0] in self.own_rows] == ["-3,5"] * len(self.own_rows)
                assert not self.tab.faults
                self.counts.update({step: 1, "labels changed": len(dict(before.items() ^ self.expected.items()))})
        finally:
            for tab in self.tabs:
                tab.page.context.close()
            self.served.close()
        return self.counts

    def rows(self):
        return list(csv.reader(io.StringIO(self.table.read_text()), delimiter=";"))

    def targets(self):
        tiles, is_single = self.screen["tiles"], self.screen["view"] == "offers" or self.screen["isZoomed"]
        selected = [] if is_single else [tile for tile in tiles if tile["isTicked"]]
        return selected or [tile for tile in tiles if tile["isFramed"]]

    def expect(self, labels):
        self.last[self.tab] = {
            n: (self.expected.get(n), own) for n, own in labels.items() if self.expected.get(n) != own
        }
        self.expected = {name: label for name, label in (self.expected | labels).items() if label}

    def expect_if_agreed(self, label):
        names = [tile["name"] for tile in self.targets()]
        if sum(name in self.expected for name in names) > 1:
            agrees = self.random.random() < 0.5
            self.tab.click("#asking-yes" if agrees else "#asking-cancel")
            if not agrees:
                return
        self.expect(dict.fromkeys(names, label))

    def leave_zoom(self):
        if self.screen["isZoomed"]:
            self.tab.press("Escape")
            self.screen = self.tab.page.evaluate(SCREEN)

    def key(self):
        position = self.random.randrange(3)
        self.tab.hit(str(position + 1))
        self.expect_if_agreed(self.screen["classes"][position])

    def click_class(self):
        self.leave_zoom()
        self.tab.page.mouse.move(900, 300)
        self.tab.page.mouse.move(100, 20, steps=3)
        self.screen = self.tab.page.evaluate(SCREEN)
        position = self.random.randrange(3)
        is_asked = sum(tile["name"] in self.expected for tile in self.targets()) > 1
        self.tab.page.locator(".give").nth(position).click(click_count=1 if is_asked else self.random.choice([1, 2]))
        self.tab.settle()
        self.expect_if_agreed(self.screen["classes"][position])

    def enter(self):
        screen = self.screen
        self.tab.hit("Enter")
        if screen["view"] == "offers":
            tiles = self.targets() if screen["isZoomed"] else screen["tiles"]
            self.expect({tile["name"]: screen["offered"] for tile in tiles if tile["isTicked"]})
            self.tab.hit("Enter")  # one too many
        else:
            self.expect({tile["name"]: tile["guess"] for tile in self.targets() if tile["guess"]})

    def remove(self):
        self.tab.hit("Delete")
        self.expect_if_agreed(None)

    def undo(self):
        if changes := self.last.pop(self.tab, None):
            self.tab.hit("Control+z")
            self.expect({name: old for name, (old, new) in changes.items() if self.expected.get(name) == new})
            del self.last[self.tab]

    def move(self):
        key = self.random.choice(["ArrowRight", "Shift+ArrowDown", " ", "Control+a", "+", "-", "click", "hover"])
        if key in ("click", "hover"):
            self.leave_zoom()
            if self.screen["tiles"]:
                getattr(self.tab.tile(self.random.randrange(len(self.screen["tiles"]))), key)()
            return
        self.tab.hit(key)
        if key == "-":
            self.last.pop(self.tab, None)

    def turn(self):
        self.leave_zoom()
        if self.random.random() < 0.3:
            self.tab.hit(self.random.choice(["PageDown", "PageUp"]))
        else:
            self.tab.view(self.random.choice(VIEWS))

    def type_name(self):
        if sum(tile["name"] in self.expected for tile in self.targets()) < 2:
            self.tab.page.keyboard.type(self.random.choice(["2nd sort", "usual 1", "a1"]))
            self.tab.hit("Escape")

    def rename(self):
        self.leave_zoom()
        old, new = self.random.choice(self.screen["classes"]), f"name {self.counts['rename']}"
        self.tab.page.get_by_label(f"Rename or merge {old}", exact=True).click()
        self.tab.page.keyboard.insert_text(new)
        self.tab.hit("Enter")
        self.expected = {name: new if label == old else label for name, label in self.expected.items()}
        self.last.clear()

    def other_tab(self):
        self.tabs.reverse()

    def restart(self):
        self.served.close()
        self.served = self.start()
        for tab in self.tabs:
            tab.open(self.served)
        self.last.clear()

    def answer(self, button):
        self.tab.look()
        if is_asked := self.tab.page.locator(button).is_visible():
            self.tab.click(button)
        return is_asked

    def edit(self):
        rows = self.rows()
        row = self.random.choice(rows[1:])
        row[1] = self.random.choice([*self.screen["classes"], ""])
        save_outside(self.table, "".join(";".join(row) + "\r\n" for row in rows))
        self.counts["questions"] += self.answer("#agree")
        self.expected = {name: label for name, label in (self.expected | {row[0]: row[1]}).items() if label}
        self.sheet = None  # nobody could merge two programs' edits of one cell

    def open_sheet(self):
        self.sheet = self.table.read_bytes().decode(), dict(self.expected)

    def save_sheet(self):
        if self.sheet is None:
            return self.open_sheet()
        text, labels = self.sheet
        save_outside(self.table, text)
        restores = self.random.random() < 0.7
        is_asked = self.answer("#restore" if restores else "#agree")
        assert is_asked or labels == self.expected
        self.counts["questions"] += is_asked
        if not restores:
            self.expected = dict(labels)
            self.last.clear()
        return None

    def damage(self):
        text = self.table.read_bytes().decode()
        if self.random.random() < 0.3:
            self.table.unlink()
        else:
            save_outside(self.table, text[: self.random.randrange(text.index("\n"), text.index("\n") + 25)])
        self.tab.hit("1")
        if self.tab.page.locator("#asking").is_visible():
            self.tab.hit("Escape")
        assert self.answer("#restore")
        self.counts["questions"] += 1
