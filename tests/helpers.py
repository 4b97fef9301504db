"""Small images that a network can learn, and ways to run regraft."""

import csv
import json
import os
import struct
import sys
import zlib
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from regraft import RegraftError
from regraft.core.settings import EncoderSettings
from regraft.networks.encoders.opening import open_encoder

ROOT = Path(__file__).parent.parent
TINY = {"encoder": "resnet10-narrow", "scratch": True, "size": 32}
TINY_FLAGS = ["--encoder", "resnet10-narrow", "--scratch", "--size", "32"]
SMALL_PROJECTOR = {"projector_hidden": 32, "projector_out": 16}
CLASSES = ("across", "checks", "down")
TAGS = ("red", "green", "blue")
FILE, WIDTH, HEIGHT = "_annotations.coco.json", 96, 64
REGRAFT = [sys.executable, "-m", "regraft"]


def stripes(kind, random, side=32):
    y, x = np.mgrid[:side, :side] * random.uniform(0.7, 1.0) + random.uniform(0, 6)
    pattern = (np.sin(y), np.sin(y) * np.sin(x), np.sin(x))[kind % 3]
    pixels = 128 + pattern[..., None] * random.uniform(60, 100, 3) + random.normal(0, 8, (side, side, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def striped_set(each, seed=0, classes=3):
    random, labels = np.random.default_rng(seed), np.repeat(np.arange(classes), each)
    return np.stack([stripes(label, random) for label in labels]), labels


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if pixels is None:
        pixels = np.random.default_rng(list(os.fsencode(path.name + path.parent.name))).integers(
            0, 256, (8, 8, 3), np.uint8
        )
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def png_claiming(width, height):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


def write_classes(folder, each, seed=0, classes=CLASSES):
    images, labels = striped_set(each, seed, len(classes))
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        save(folder / classes[label] / f"{number}.png", pixels)
    return folder


def tagged_set(count, seed=0):
    """Noise with up to three coloured bars, and the tags that name them."""
    random = np.random.default_rng(seed)
    images, present = random.integers(0, 60, (count, 32, 32, 3), np.uint8), random.random((count, 3)) < 0.45
    for image, colour in np.argwhere(present):
        top = 10 * colour + random.integers(0, 4)
        images[image, top : top + 8, :, colour] += 180
    return images, [[TAGS[colour] for colour in np.flatnonzero(row)] for row in present]


def measured_set(count, seed=0):
    """Noise with a red bar, and the bar's length as a share, which is known only roughly."""
    random = np.random.default_rng(seed)
    images, lengths = random.integers(0, 60, (count, 32, 32, 3), np.uint8), random.integers(2, 32, count)
    for image, length in zip(images, lengths, strict=True):
        image[4:28, :length, 0] += 180
    return images, (lengths / 32 + random.normal(0, 0.02, count)).round(4).tolist()


def inspected_set(good, defects, seed=0):
    """Wide images of a grainy surface, and their masks. The last ones have a small dark spot."""
    random = np.random.default_rng(seed)
    images = random.normal(random.uniform(130, 170, (good + defects, 1, 1, 1)), 12, (good + defects, 64, 96, 3))
    masks = np.zeros(images.shape[:3], np.uint8)
    for mask, (y, x) in zip(masks[good:], random.integers(6, (50, 82), (defects, 2)), strict=True):
        mask[y : y + 8, x : x + 8] = 255
    images[masks > 0] = 20
    return images.clip(0, 255).astype(np.uint8), masks


def write_parts(folder, good, defects, seed=0, masks=None):
    for number, (pixels, mask) in enumerate(zip(*inspected_set(good, defects, seed), strict=True)):
        save(folder / ("defect" if mask.any() else "good") / f"{seed}-{number}.png", pixels)
        if masks and mask.any():
            save(masks / f"{seed}-{number}.png", mask)
    return folder


def write_labelled(folder, images, labels):
    """Write the images with a labels.csv beside them. A list of tags is joined by semicolons."""
    cells = [";".join(label) if isinstance(label, list) else label for label in labels]
    rows = [(save(folder / f"{number}.png", pixels).name, cells[number]) for number, pixels in enumerate(images)]
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file", "label"), *rows])
    return folder


def write_scenes(folder, count, seed=0, ids=(0, 7)):
    """A red square and a green triangle on noise, in Roboflow's layout and with its unused parent category."""
    from regraft.data.objects import masks  # the GPU tests must import this file without pycocotools

    random, images, annotations = np.random.default_rng(seed), [], []
    for number in range(count):
        pixels = random.integers(0, 60, (HEIGHT, WIDTH, 3), np.uint8)
        for kind, x in enumerate(random.permutation([4, 52]) + random.integers(0, 8, 2)):
            x, y, side = int(x), int(random.integers(2, 28)), int(random.integers(22, 32))
            polygon = [x, y, x + side, y, x + side, y + side] + [x, y + side] * (kind == 0)
            rle = masks.as_rle([polygon], WIDTH, HEIGHT)
            pixels[masks.decoded(rle) > 0, kind] = 255
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": 10 * number,
                    "category_id": ids[kind],
                    "bbox": [x, y, side, side],
                }
                | {"segmentation": [polygon], "area": masks.area(rle), "iscrowd": 0}
            )
        images.append(
            {
                "id": 10 * number,
                "file_name": save(folder / f"{number}.png", pixels).name,
                "width": WIDTH,
                "height": HEIGHT,
            }
        )
    categories = [{"id": 99, "name": "square"}, {"id": ids[0], "name": "square"}, {"id": ids[1], "name": "<triangle>"}]
    (folder / FILE).write_text(
        json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})
    )
    return folder


def painted_set(count, seed=0):
    """Noise with a red disc and a thin green bar, and the masks that number them 1 and 2."""
    random, (y, x) = np.random.default_rng(seed), np.mgrid[:48, :64]
    images, masks = random.integers(0, 90, (count, 48, 64, 3), np.uint8), np.zeros((count, 48, 64), np.uint8)
    for mask in masks:
        top, left, radius, bar = random.integers((12, 12, 7, 2), (36, 52, 14, 56))
        mask[np.hypot(y - top, x - left) < radius], mask[:, bar : bar + 6] = 1, 2
    images[masks == 1, 0], images[masks == 2, 1] = 230, 230
    return images, masks


def write_painted(folder, count, seed=0):
    for number, (pixels, mask) in enumerate(zip(*painted_set(count, seed), strict=True)):
        save(folder / "images" / f"{number}.png", pixels), save(folder / "masks" / f"{number}.png", mask)
    (folder / "classes.txt").write_text("background\ndisc\n<bar>\n")
    return folder


def write_clip(path, frames, times=None, codec="libx264", prepare=lambda stream: None, **container_options):
    """Write frames at their times in seconds, by default ten a second. Every fifth is a key frame."""
    import av  # the GPU tests must import this file without it

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options) as container:
        quality = {} if codec in ("mpeg4", "wmv2") else {"crf": "12"}
        stream = container.add_stream(codec, rate=10, options={"g": "5", "threads": "1", **quality})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        tick = stream.codec_context.time_base = Fraction(1, 10 if times is None else 1000)
        prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = number if times is None else round(times[number] * 1000), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(weights_of(first), weights_of(second), **{"rtol": 0, "atol": 0} | tolerance)


def unavailable(reason):
    """CI must have everything. Elsewhere, a missing browser or connection only skips."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def opened(name, **settings):
    return open_encoder(EncoderSettings(encoder=str(name), **settings))


def downloaded(name, **settings):
    try:
        return opened(name, **settings).eval()
    except RegraftError as error:
        if "Cannot get" not in str(error):
            raise
        unavailable(str(error))


@cache
def require_default_encoder():
    downloaded("facebook/dinov2-small", size=14)
