"""Scratches, stains and misplaced pieces drawn onto images, so that a student sees more than good parts."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_PATCHES_A_DEFECT = 90  # most of a frame stays as it was
_SMOOTHING = 2  # shapes are drawn this much larger, and then shrunk


def with_made_up_defects(frame: np.ndarray, stride: int, random: np.random.Generator) -> np.ndarray:
    """Return a copy of (height, width, 3) bytes with defects from faint to plain, a few patches of `stride` long."""
    height, width = frame.shape[:2]
    side = 12 * stride
    margin = side // 2  # so that a defect can lie on the edge
    source = np.pad(frame, [(margin, margin), (margin, margin), (0, 0)], "symmetric")
    pixels = source.astype(np.float32)
    for _ in range(-(-height * width // (_PATCHES_A_DEFECT * stride**2))):
        (top, left), (other_top, other_left) = random.integers((height, width), size=(2, 2))
        window, is_scratch = pixels[top : top + side, left : left + side], random.random() < 0.6
        if not is_scratch and random.random() < 0.5:
            piece = source[other_top : other_top + side, other_left : other_left + side]
            paint = np.rot90(piece, int(random.integers(4)))
        else:
            paint = window + random.uniform(0.12, 0.5) * (random.choice([0, 0, 255]) - window)
        window += _shape(side, is_scratch, random)[..., None] * (paint - window)
    return pixels[margin:-margin, margin:-margin].round().astype(np.uint8)


def _shape(side: int, is_scratch: bool, random: np.random.Generator) -> np.ndarray:
    """Return how much of each pixel of a square is covered by a wandering line, or by a ragged blot."""
    canvas = Image.new("L", (_SMOOTHING * side,) * 2)
    if is_scratch:
        turns = random.uniform(0, 2 * np.pi) + random.normal(0, random.uniform(0, 0.3), 16).cumsum()
        points = np.exp(1j * (turns + random.normal(0, random.uniform(0, 0.7), 16))).cumsum()
        points = (points - points.mean()) * random.uniform(0.02, 0.07)
    else:
        points = np.exp(2j * np.pi * np.arange(12) / 12) * random.uniform(0.4, 1, 12) * random.uniform(0.04, 0.2)
    corners = [(canvas.width * (0.5 + point.real), canvas.width * (0.5 + point.imag)) for point in points]
    if is_scratch:
        ImageDraw.Draw(canvas).line(corners, fill=255, width=max(1, round(canvas.width * random.uniform(0.007, 0.03))))
    else:
        ImageDraw.Draw(canvas).polygon(corners, fill=255)
    blurred = canvas.filter(ImageFilter.GaussianBlur(canvas.width * random.uniform(0.003, 0.012)))
    return np.asarray(blurred.reduce(_SMOOTHING), np.float32) / 255
