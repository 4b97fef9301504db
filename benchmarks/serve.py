"""What `serve` costs beyond its model, and whether its memory and that of `predict` on a clip stay flat.

one: one client's time for an answer, beside that of decoding the image and calling the network directly.
many: 32 clients' rate beside that of `predict` on files, with every answer checked, and the server's memory.
video: the peak memory of `predict` on every frame of a minute, and of an hour.

The networks are small and have random weights, which cost what trained ones do. The clients share the server's cores.
It needs Linux.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import av
import numpy as np
import torch
from common import arguments, empty_cache, record
from PIL import Image

import regraft
from regraft.core.allocator import collect_garbage_less_often, keep_freed_memory
from regraft.data.images.reader import read_image
from regraft.networks.augment.views import as_images

REGRAFT = [sys.executable, "-m", "regraft"]
CLIENTS, PHOTOS, FRAMES_A_SECOND = 32, 200, 30


def blotches(random, width, height):
    return Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize((width, height), Image.BICUBIC)


def fitted(folder, encoder, size):
    """A model of a number, whose answer is another for each image, so that a swapped one shows."""
    random = np.random.default_rng(0)
    images = [np.asarray(blotches(random, size, size)) for _ in range(24)]
    values = [float(image[..., 0].mean()) for image in images]
    settings = {"encoder": encoder, "scratch": True, "size": size, "device": "cpu", "precision": "float32"}
    regraft.fit(images, values, task="regression", **settings).save(folder / encoder)
    return folder / encoder


@contextmanager
def served(model):
    """Yield the address and the process of the command."""
    words = [*REGRAFT, "serve", model, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield urlsplit(process.stdout.readline().strip()), process
        finally:
            process.terminate()


def megabytes(process):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def cpu_seconds(process):
    return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def one_client(model, files, address):
    connection = HTTPConnection(address.netloc)
    network, dtype = model.network.to(memory_format=torch.channels_last), model.inference.dtype

    def directly(content):
        pixels = read_image(content, model.side, model.scale).pixels
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            network(as_images(torch.from_numpy(pixels[None].copy())))

    def through_the_server(content):
        connection.request("POST", "/predict", content)
        json.load(connection.getresponse())

    milliseconds = {directly: [], through_the_server: []}
    for some in np.array_split(files, 4):  # in turns, as a machine's pace drifts
        for ask, own in milliseconds.items():
            for content in map(Path.read_bytes, some):
                started = time.perf_counter()
                ask(content)
                own.append(1000 * (time.perf_counter() - started))
        connection.close()  # or the server would, while it is idle
    alone, over_http = map(np.median, milliseconds.values())
    return {"model_ms": alone, "served_ms": over_http, "overhead_ms": over_http - alone, "requests": len(files)}


async def answers_of_many(address, contents, count):
    """Each client sends its next request when the last is answered. Return the image and the value of each."""
    numbers, answers = iter(range(count)), []

    async def client():
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for image in (number % len(contents) for number in numbers):
            head = f"POST /predict HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(contents[image])}\r\n\r\n"
            writer.write(head.encode() + contents[image])
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            answers.append((image, json.loads(body)[0]["value"] if head.startswith(b"HTTP/1.1 200") else None))
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return answers


def many_clients(model, files, address, process, requests):
    """Five rounds. In each, `predict` gets a tenth as many images as the server does."""
    contents, answers, rounds = [file.read_bytes() for file in files], [], []
    expected = np.array([row.value for row in model.predict(files)])
    some = list(np.resize(files, max(PHOTOS, requests // 50)))
    for _ in range(5):
        start = time.perf_counter(), time.process_time()
        model.predict(some)
        middle = time.perf_counter(), time.process_time(), cpu_seconds(process)
        answers += (own := asyncio.run(answers_of_many(address, contents, requests // 5)))
        rounds.append(
            {
                "predict_a_second": len(some) / (middle[0] - start[0]),
                "served_a_second": len(own) / (time.perf_counter() - middle[0]),
                "predict_cpu_ms": 1000 * (middle[1] - start[1]) / len(some),
                "served_cpu_ms": 1000 * (cpu_seconds(process) - middle[2]) / len(own),
                "server_megabytes": megabytes(process),
            }
        )
    differences = [(abs(value - expected[image]), image, value) for image, value in answers if value is not None]
    return {
        "requests": len(answers),
        "failed": len(answers) - len(differences),
        "swapped": sum(int(np.abs(expected - value).argmin() != image) for _, image, value in differences),
        "largest_difference": max(differences)[0],
        "least_gap_between_images": np.diff(np.sort(expected)).min(),
        "share_of_predicts_rate": np.median([own["served_a_second"] / own["predict_a_second"] for own in rounds]),
    } | {name: [own[name] for own in rounds] for name in rounds[0]}


def write_clip(path, minutes):
    """One minute is encoded, and its packets are repeated."""
    random, frames = np.random.default_rng(0), 60 * FRAMES_A_SECOND
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", FRAMES_A_SECOND, {"preset": "ultrafast"}, width=96, height=64)
        encoded = []
        for number in range(frames):
            frame = av.VideoFrame.from_image(blotches(random, 96, 64))
            frame.pts = number
            encoded += stream.encode(frame)
        encoded = [(bytes(own), own.is_keyframe, own.time_base) for own in encoded + stream.encode(None)]
        for number in range(minutes * frames):
            content, is_keyframe, time_base = encoded[number % frames]
            packet = av.Packet(content)
            packet.stream, packet.is_keyframe, packet.time_base = stream, is_keyframe, time_base
            packet.pts = packet.dts = number
            packet.duration = 1
            container.mux(packet)
    return path


def video(folder):
    model, figures = fitted(folder, "resnet10-narrow", 32), {}
    for minutes in (1, 60):
        clip, rows = write_clip(folder / f"{minutes}.mp4", minutes), folder / f"{minutes}.csv"
        process = subprocess.Popen([*REGRAFT, "predict", model, clip, "--out", rows, "--device", "cpu"])
        peak = 0.0
        while process.poll() is None:  # the system's own count would start from the size of this process
            status = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = int(status[1]) / 1024 if status else peak
            time.sleep(0.1)
        figures[f"{minutes} min"] = {"rows": len(rows.read_text().splitlines()) - 1, "peak_megabytes": peak}
    return figures


if __name__ == "__main__":
    parser = arguments(__doc__, data=False)
    parser.add_argument("parts", nargs="+", choices=["one", "many", "video"])
    parser.add_argument("--encoder", default="resnet18", help="the one that is served")
    parser.add_argument("--size", type=int, default=160)
    parser.add_argument("--requests", type=int, default=10_000)
    given = parser.parse_args()
    keep_freed_memory(), collect_garbage_less_often()  # as the command line does
    with empty_cache() as scratch:
        if "video" in given.parts:
            record("serve-video", video(scratch))
        if {"one", "many"} & set(given.parts):
            path, generator = fitted(scratch, given.encoder, given.size), np.random.default_rng(1)
            photos = [scratch / f"{number}.jpg" for number in range(PHOTOS)]
            for photo in photos:
                blotches(generator, 320, 240).save(photo)
            loaded, what = regraft.load(path, device="cpu"), {"encoder": given.encoder, "size": given.size}
            loaded.cache = "none"  # looking there would only slow `predict` down
            with served(path) as (url, server):
                if "one" in given.parts:
                    record("serve-one-client", what | one_client(loaded, photos, url))
                if "many" in given.parts:
                    record("serve-many-clients", what | many_clients(loaded, photos, url, server, given.requests))
