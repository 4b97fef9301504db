"""A browser tab on the labelling page, whose clock moves only when the person is said to look."""

import csv
import os
import time

import regraft

COUNT_REQUESTS = """
window.waiting = 0;
const send = fetch, parse = Response.prototype.json;
window.fetch = (...given) => (waiting++, send(...given).catch((error) => { waiting--; throw error; }));
Response.prototype.json = function () { return parse.call(this).finally(() => waiting--); };
"""
IS_SETTLED = """() => !waiting && document.querySelector("#grid").ariaBusy == "false"
    && [...document.images].every((image) => image.complete)"""


def serve(folder, table, **options):
    served = regraft.label(folder, table, browser=False, wait=False, device="cpu", **options)
    served._worker.wait(for_all_images=True)
    return served


def labels_in(table, separator=","):
    if not table.exists():
        return {}
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file, delimiter=separator))[1:]
    assert len({row[0] for row in rows}) == len(rows)
    return {row[0]: row[1] for row in rows if row[1]}


def save_outside(table, text):
    """Write the table as another program did a while ago, so that the page need not wait for it to finish."""
    table.write_bytes(text.encode())
    os.utime(table, (time.time() - 10,) * 2)


class Tab:
    def __init__(self, browser):
        self.page = browser.new_context(viewport={"width": 1024, "height": 700}).new_page()
        self.page.set_default_timeout(30_000)
        self.page.add_init_script(COUNT_REQUESTS)
        self.page.clock.install(time=0)
        self.page.clock.pause_at(3600)
        self.faults = []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or self.faults.append(sent.url))

    def open(self, served):
        self.served = served
        self.page.goto(served.url)
        self.settle()
        self.look()
        return self

    def settle(self):
        self.page.wait_for_function(IS_SETTLED, polling=10)

    def look(self):
        """Let time pass, in which the page also asks the server for news."""
        self.served._worker.wait()
        sight = None
        while sight != (sight := self.page.evaluate("[...document.images].map(image => image.src)")):
            self.page.clock.fast_forward(1100)
            self.settle()

    def hit(self, *keys):
        """Press keys, with no time to see what they bring."""
        for key in keys:
            self.page.keyboard.press(key)
        self.settle()

    def press(self, *keys):
        self.hit(*keys)
        self.look()

    def click(self, target, **options):
        (self.page.locator(target) if isinstance(target, str) else target).click(**options)
        self.settle()
        self.look()

    def view(self, name):
        self.click(f"nav [data-name={name}]")

    def tile(self, position):
        return self.page.locator(".tile").nth(position)

    def names(self, selector=""):
        return self.page.locator(f".tile{selector}").evaluate_all("tiles => tiles.map(tile => tile.title)")

    def text(self, selector):
        return self.page.locator(selector).inner_text()

    def labels(self):
        return labels_in(self.served.table)
