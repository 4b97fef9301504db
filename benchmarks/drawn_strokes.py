"""Strokes that a script draws from a full mask, in place of a person's."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

UNLABELLED = 255


def strokes(mask, random, share=0.02):
    """Straight strokes 3 px wide on `share` of the pixels, split evenly among the classes that have room for them.

    As a person's do, they keep 3 px from a class's edges, or to its middle where it is thinner than that.
    """
    result, left = np.full_like(mask, UNLABELLED), share * mask.size
    classes = sorted(set(np.unique(mask)) - {UNLABELLED}, key=lambda own: (mask == own).sum())
    for done, own in enumerate(classes):
        depth = ndimage.distance_transform_edt(mask == own)
        inside = (depth > 3) | ((depth > 0) & (depth == ndimage.maximum_filter(depth, 3)))
        places, wanted = np.argwhere(inside)[:, ::-1], min(left / (len(classes) - done), 0.5 * inside.sum())
        painted, canvas = np.zeros_like(inside), Image.new("1", mask.shape[::-1])
        while painted.sum() < wanted:
            angle = random.uniform(0, np.pi)
            middle, half = random.choice(places), 0.08 * min(mask.shape) * np.array([np.cos(angle), np.sin(angle)])
            ImageDraw.Draw(canvas).line([*(middle - half), *(middle + half)], 1, width=3)
            painted = np.asarray(canvas) & inside
        result[painted], left = own, left - painted.sum()
    return result
