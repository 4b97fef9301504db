"""LabelMe: a JSON file for each image, which lists the shapes that were drawn on it."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted
from regraft.data.objects import masks
from regraft.data.objects.stated import MALFORMED, TWO_CORNERS, Shape, StatedImage, number_in, read_json
from regraft.data.tables.label_cells import cell_text

SIGN = rb'"shapes"\s*:\s*\[\s*\{'
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NO_CLASSES = ("__ignore__", "_background_")  # the names that LabelMe's own converters reserve
_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)


def read_labelme(file: Path) -> StatedImage:
    """Return the image that a file names, with its objects. Shapes of one class and group are parts of one object."""
    content, place = read_json(file), str(file)
    try:
        width, height = (int(number_in(content.get(side) or 0, place)) for side in ("imageWidth", "imageHeight"))
        groups = defaultdict(list)
        for number, drawn in enumerate(content["shapes"], 1):
            place = f"shape {number} of {file}"
            shape, group = _shape(drawn, place, width, height), drawn.get("group_id")
            groups[place if group is None or shape.fault else (shape.label, group)].append(shape)
        shapes = [_joined(parts, width, height) for parts in groups.values()]
        return StatedImage(str(content.get("imagePath") or ""), shapes, (width, height))
    except (*MALFORMED, OSError) as error:
        raise RegraftError(
            f"There is a fault in {place} ({error!r}). A LabelMe file needs `shapes`, each with a `label` and "
            "`points`. Save it again in LabelMe, or move it away."
        ) from None


def _shape(drawn: Mapping[str, Any], place: str, width: int, height: int) -> Shape:
    kind, label = (drawn.get("shape_type") or "polygon").strip().lower(), cell_text(drawn["label"])
    if kind in _WITHOUT_AREA or label in _NO_CLASSES:
        return Shape(place, label, fault=f"it is marked {label}" if label in _NO_CLASSES else f"a {kind} has no area")
    points = np.array([(number_in(x, place), number_in(y, place)) for x, y in drawn["points"]]).reshape(-1, 2)
    if kind == "rectangle":  # it may have been drawn from any corner
        return Shape(place, label, [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()], TWO_CORNERS)
    if kind == "mask":  # a PNG file of what lies in the box
        limits.PIXELS.check(width * height, place)
        canvas = Image.new("1", (width, height))
        with Image.open(io.BytesIO(base64.b64decode(drawn["mask"])), formats=["PNG"]) as patch:
            canvas.paste(Image.fromarray(np.asarray(patch.convert("L")) > 0), (int(points[0, 0]), int(points[0, 1])))
        return Shape(place, label, outline=masks.encoded(np.asarray(canvas)))
    if kind == "circle":
        centre, on_rim = points
        points = centre + np.linalg.norm(on_rim - centre) * np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
    elif kind not in ("polygon", "rotation", "oriented_rectangle"):
        raise RegraftError(f"The type {quoted(kind)} of {place} is unknown. Draw it as a rectangle or a polygon.")
    polygon = points.ravel().tolist()
    return Shape(place, label, polygon, TWO_CORNERS, [polygon])


def _joined(parts: Sequence[Shape], width: int, height: int) -> Shape:
    outlines = [part.outline for part in parts if part.outline]
    if len(parts) > 1 and any(isinstance(outline, dict) for outline in outlines):
        drawn = [masks.as_rle(masks.checked_outline(outline, width, height), width, height) for outline in outlines]
        return parts[0]._replace(box=(), outline=masks.encoded(np.any([masks.decoded(each) for each in drawn], axis=0)))
    box = [number for part in parts for number in part.box]
    return parts[0]._replace(box=box, outline=outlines[0] if len(outlines) == 1 else [own[0] for own in outlines])
