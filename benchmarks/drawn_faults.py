"""Inspection tasks made from other image sets, by drawing faults onto some of their images.

They stand in for parts that are textured, unaligned or dirty, of which the real sets have none.
"""

from pathlib import Path

import numpy as np
from common import pool
from PIL import Image, ImageDraw, ImageFilter

# The task whose images are the parts, the classes that are used, and the faults that are drawn on them.
SETS = {
    "dirty-metal": ("steel", slice(0, 6, 2), ("scratch",)),
    "stained-metal": ("steel", slice(1, 6, 2), ("stain", "patch", "scratch")),
    "textured": ("textures", slice(0, 10, 2), ("stain", "scratch")),
    "unaligned": ("aerial", slice(0, 7, 3), ("patch", "stain", "scratch")),
}
GOOD, DEFECTS = 70, 40


def with_fault(image: Image.Image, kind: str, random: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """Return the image with one faint fault, and the fault's mask."""
    size = np.array(image.size)
    centre, pixels = size * random.uniform(0.15, 0.85, 2), np.asarray(image, np.float32)
    mask = Image.new("L", tuple(4 * size))
    pen = ImageDraw.Draw(mask)
    if kind == "scratch":
        angles = random.uniform(0, np.pi) + np.cumsum(random.normal(0, 0.35, 8))
        steps = np.stack([np.cos(angles), np.sin(angles)], axis=1) * size.min() * random.uniform(0.015, 0.03)
        points = centre + np.cumsum(steps, axis=0) - steps.sum(axis=0) / 2
        pen.line([tuple(4 * point) for point in points], fill=255, width=6)
        paint = pixels * random.uniform(0.4, 0.65)
    else:
        radii = size.min() * random.uniform(0.025, 0.06, 2)
        pen.ellipse([*(4 * (centre - radii)), *(4 * (centre + radii))], fill=255)
        mask = mask.filter(ImageFilter.GaussianBlur(4))
        turned = np.asarray(image.rotate(90).filter(ImageFilter.GaussianBlur(1.5)), np.float32)
        paint = turned if kind == "patch" else pixels * random.uniform(0.6, 0.8) + random.uniform(0, 20)
    mask = mask.resize(image.size, Image.Resampling.BOX)
    share = np.asarray(mask, np.float32)[..., None] / 255
    return Image.fromarray((pixels + share * (paint - pixels)).clip(0, 255).astype(np.uint8)), mask


def write_set(data: Path, name: str, folder: Path) -> Path:
    """Write good/, defect/ and masks/. No test image of the source is used, and no image twice."""
    task, chosen, kinds = SETS[name]
    files, labels = pool(data / "tasks" / task)
    random = np.random.default_rng(0)
    files = random.permutation(files[np.isin(labels, np.unique(labels)[chosen])])[: GOOD + DEFECTS]
    for subfolder in ("good", "defect", "masks"):
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(files):
        image = Image.open(file).convert("RGB").resize((224, 224))
        if number >= GOOD:
            image, mask = with_fault(image, kinds[number % len(kinds)], random)
            mask.save(folder / "masks" / f"{number}.png")
        image.save(folder / ("good" if number < GOOD else "defect") / f"{number}.png")
    return folder
