"""`serve`: its answers, its limits, who it answers, and its page. tests/tasks puts every task through it."""

import base64
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from http.client import HTTPConnection
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
from helpers import CLASSES
from killer import exit_code, forks, started

import regraft
from regraft import RegraftError
from regraft.cli import main
from regraft.web.serving import api

FORM = {"Content-Type": "multipart/form-data; boundary=XX"}


class Gate:
    """Holds a model's batches until it is opened, and notes their sizes."""

    def __init__(self, model):
        self.opened, self.reached, self.batches = threading.Event(), threading.Event(), []
        run = model.run

        def held(images, draw=False):
            self.batches.append(len(images))
            self.reached.set()
            assert self.opened.wait(60)
            if any(item.name == "fatal" for item in images.items):
                raise model.damaged()
            return run(images, draw)

        model.run = held


@pytest.fixture
def model(model_folder):
    return regraft.load(model_folder)


@pytest.fixture
def server(model):
    with regraft.serve(model, port=0, wait=False) as running:
        yield running


@pytest.fixture(scope="module")
def files(photos):
    return sorted((photos / "test").rglob("*.png"))


def sent(url, path, body=None, headers=()):
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc, timeout=60)
    connection.request("GET" if body is None else "POST", address.path + path, body, dict(headers))
    return connection


def reply(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.load(response)


def ask(server, *arguments):
    return reply(sent(server.url, *arguments))


def form(*parts):
    """Each part is a file's name, or None for a field of text, and its content."""
    start = '--XX\r\nContent-Disposition: form-data; name="image"{}\r\n\r\n'
    named = ((start.format("" if name is None else f'; filename="{name}"'), content) for name, content in parts)
    return b"".join(head.encode() + content + b"\r\n" for head, content in named) + b"--XX--\r\n"


def wait_until_read(server):
    """The server has one loop, so after a few later answers it has also read the small requests before them."""
    assert all(ask(server, "health")[0] == 200 for _ in range(3))


def test_a_form_gives_a_row_for_each_file_in_order_and_stores_nothing(server, model, files, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", None)  # where a form's large files would go
    padded = files[0].read_bytes() + bytes(2_000_000)
    body = form(("ü.png", padded), ("cut.png", files[0].read_bytes()[:200]), ("b.png", files[-1].read_bytes()))
    status, (first, cut, last) = ask(server, "predict?probabilities=true", body, FORM)
    expected = regraft.predict(model, [files[0], files[-1]], probabilities=True)
    assert first == pytest.approx(expected[0] | {"file": "ü.png"}, abs=1e-4)
    assert last == pytest.approx(expected[1] | {"file": "b.png"}, abs=1e-4)
    assert (status, cut["file"], cut["label"]) == (200, "cut.png", None) and "truncated" in cut["error"]


def test_it_reads_no_path_that_a_request_names(server, files):
    path = str(files[0])
    for body, headers in [(path, {}), (json.dumps({"file": path}), {}), (form((path, b"")), FORM)]:
        status, (row,) = ask(server, "predict", body, headers)
        assert (status, row["label"], bool(row["error"])) == (200, None, True)
    assert ask(server, "predict", form((None, path.encode())), FORM)[0] == 400
    assert ask(server, f"predict?file={path}", b"")[0] == 400


def test_a_malformed_request_is_told_why(server):
    for body, headers in [(b"no form", FORM), (form(), FORM), (form(), {"Content-Type": "multipart/form-data"})]:
        status, content = ask(server, "predict", body, headers)
        assert status == 400 and "The form" in content["error"]
    assert ask(server, "predict?probabilities=perhaps", b"")[0] == 400
    assert ask(server, "predict")[0] == 405


def test_a_body_over_the_limit_gets_413_however_it_is_sent(server, files):
    status, content = ask(server, "predict", b"", {"Content-Length": "100000001"})
    assert status == 413 and "100,000,000" in content["error"]
    assert ask(server, "predict", (bytes(1_000_000) for _ in range(101)))[0] == 413  # of no stated length
    with pytest.raises(HTTPError, match="413"):  # this client sends all before it reads anything
        urlopen(server.url + "predict", bytes(100_000_001))
    assert ask(server, "predict", form(*[("a", b"")] * 1001), FORM)[0] == 413
    assert ask(server, "predict", files[0].read_bytes())[0] == 200


def test_requests_that_arrive_together_are_one_batch_and_each_gets_its_own_answer(server, model, files):
    expected = [asdict(row) | {"file": "#0"} for row in model.predict(files)]
    gate = Gate(model)
    connections = [sent(server.url, "predict", files[0].read_bytes())]
    gate.reached.wait(60)
    connections += [sent(server.url, "predict", file.read_bytes()) for file in files[1:]]
    wait_until_read(server)
    gate.opened.set()
    assert [reply(each)[1][0] for each in connections] == [pytest.approx(row, abs=1e-4) for row in expected]
    assert gate.batches == [1, len(files) - 1]


def test_one_request_does_not_fail_those_in_its_batch(server, model, files):
    gate, photo = Gate(model), files[0].read_bytes()
    connections = [sent(server.url, "predict", photo)]
    gate.reached.wait(60)
    connections += [sent(server.url, "predict", form((name, photo)), FORM) for name in ("a", "fatal", "b")]
    wait_until_read(server)
    gate.opened.set()
    statuses, contents = zip(*map(reply, connections), strict=True)
    assert statuses == (200, 200, 500, 200) and contents[2]["error"].startswith("The model gives answers")


@pytest.mark.parametrize("limit", ["MOST_WAITING_REQUESTS", "MOST_HELD_BYTES"])
def test_a_full_queue_gets_503_until_there_is_room(limit, server, model, files, monkeypatch):
    gate, photo = Gate(model), files[0].read_bytes()
    monkeypatch.setattr(api, limit, 2 if limit == "MOST_WAITING_REQUESTS" else 2 * len(photo))
    accepted = [sent(server.url, "predict", photo) for _ in range(2)]
    wait_until_read(server)
    assert ask(server, "predict", photo)[0] == 503
    gate.opened.set()
    assert [reply(each)[0] for each in accepted] == [200, 200]
    sent(server.url, "predict", photo, {"Content-Length": "99999"}).close()  # one that gives up leaves its room
    wait_until_read(server)
    assert ask(server, "predict", photo + photo)[0] == 200


def test_closing_answers_what_was_accepted(server, model, files):
    gate, photo = Gate(model), files[0].read_bytes()
    accepted = [sent(server.url, "predict", photo) for _ in range(3)]
    wait_until_read(server)
    with ThreadPoolExecutor(1) as pool:
        closed = pool.submit(server.close)
        time.sleep(0.3)
        assert ask(server, "predict", photo) == (503, {"error": "The server is closing."}) and not closed.done()
        gate.opened.set()
    assert [reply(each)[1][0]["label"] for each in accepted] == ["across"] * 3
    with pytest.raises(ConnectionRefusedError):
        ask(server, "health")


@forks
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_the_command_prints_its_address_and_ends_cleanly(ending, model_folder):
    def command():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.argv, sys.stdout = ["regraft", "serve", str(model_folder), "--port", "0"], os.fdopen(writing, "w")
        main()

    reading, writing = os.pipe()
    with started(command) as process, os.fdopen(reading) as printed:
        os.close(writing)
        url = printed.readline().strip()
        assert reply(sent(url, "model"))[1]["classes"] == list(CLASSES)
        os.kill(process.pid, ending)
        assert (exit_code(process), printed.read()) == (0, "")


def test_it_answers_no_other_site(server):
    assert server.url == f"http://127.0.0.1:{urlsplit(server.url).port}/"
    for header in ({"Host": "other.invalid"}, {"Origin": "http://other.invalid"}):
        assert ask(server, "predict", b"", header)[0] == ask(server, "model", None, header)[0] == 403


def test_any_other_host_needs_a_token(model, monkeypatch):
    with regraft.serve(model, port=0, host="localhost", wait=False) as server:
        root, token = server.url.rstrip("/").rsplit("/", 1)
        assert (len(token), ask(server, "health")[0], reply(sent(root, "/health"))[0]) == (32, 200, 403)
    monkeypatch.setenv("REGRAFT_TOKEN", "the-same-after-a-restart")
    with regraft.serve(model, port=0, wait=False) as server:
        assert server.url.endswith("/the-same-after-a-restart/") and ask(server, "health")[0] == 200
    monkeypatch.setenv("REGRAFT_TOKEN", "short")
    with pytest.raises(RegraftError, match="16 or more"):
        regraft.serve(model, port=0, wait=False)


def test_a_taken_port_is_named(model):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RegraftError, match="Choose another --port"):
        regraft.serve(model, port=taken.getsockname()[1], wait=False)


DROP = """async (content) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(content), (each) => each.charCodeAt(0))], "dropped.png"));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
CAMERA_THAT_SEES = """(content) => navigator.mediaDevices.getUserMedia = async () => {
    const photo = await createImageBitmap(new Blob([Uint8Array.from(atob(content), (each) => each.charCodeAt(0))]));
    const canvas = Object.assign(document.createElement("canvas"), { width: 32, height: 32 });
    setInterval(() => canvas.getContext("2d").drawImage(photo, 0, 0), 50);
    return window.lent = canvas.captureStream();
}"""


def test_the_page_draws_the_answer_for_a_photo_and_for_the_camera(browser, server, files):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    across, checks, down = (next(file for file in files if file.parent.name == name) for name in CLASSES)
    with closing(browser.new_page()) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(server.url)
        expect(page.locator("#classes .chip")).to_have_text(list(CLASSES))
        page.set_input_files("#file", across)
        expect(page.locator("#answer")).to_have_text("across")
        expect(page.locator("#drawing")).to_have_js_property("naturalWidth", 768)
        page.evaluate(DROP, base64.b64encode(checks.read_bytes()).decode())
        expect(page.locator("#answer")).to_have_text("checks")

        page.set_input_files("#file", {"name": "<b>.png", "mimeType": "image/png", "buffer": b"text"})
        expect(page.locator("#banner")).to_contain_text("<b>.png cannot be read: not an image")
        expect(page.locator("#result")).to_be_hidden()

        page.evaluate(f"(content) => void ({CAMERA_THAT_SEES})(content)", base64.b64encode(down.read_bytes()).decode())
        page.click("#camera")
        expect(page.locator("#answer")).to_have_text("down")
        server.close()
        expect(page.locator("#banner")).to_contain_text("The server")
        expect(page.locator("#camera")).to_have_text("Use the camera")
        assert (page.evaluate("lent.active"), faults) == (False, [])
