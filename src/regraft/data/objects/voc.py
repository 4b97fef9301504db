"""Pascal VOC: an XML file for each image. The web tool LabelMe and CVAT write polygons into the same frame."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

from regraft.core import limits
from regraft.core.errors import RegraftError
from regraft.core.files import read_text
from regraft.data.objects.stated import CENTRE_AND_SIZE, TWO_CORNERS, Shape, StatedImage, number_in

SIGN = rb"<annotation[\s>]"


def read_voc(file: Path) -> StatedImage:
    """Return the image that a file names, with its objects. Their parts, such as a person's hands, are no objects."""
    try:
        root = ElementTree.fromstring(read_text(file, limits.COCO_BYTES, "XML").strip())
    except ElementTree.ParseError as error:
        raise RegraftError(f"{file} is not valid XML ({error}). Correct it, or export it again.") from None
    if root.tag != "annotation":
        raise RegraftError(f"{file} is not a Pascal VOC file, as it holds no <annotation>. Move it away.")
    width, height = (number_in(_text(root, f"size/{side}") or 0, str(file)) for side in ("width", "height"))
    shapes = [_shape(each, f"object {number} of {file}") for number, each in enumerate(root.iter("object"), 1)]
    return StatedImage(_text(root, "filename"), shapes, (width, height))


def _shape(element: ElementTree.Element, place: str) -> Shape:
    def numbers(parent: str, *tags: str) -> list[float]:
        return [number_in(_text(element, f"{parent}/{tag}"), f"<{tag}> of {place}") for tag in tags]

    shape = Shape(place, _text(element, "name"))
    if _text(element, "deleted") == "1":
        return shape._replace(fault="it is marked as deleted")
    points = [each.text for each in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", each.tag)]
    if points:
        polygon = [number_in(text, place) for text in points]
        outline = None if _text(element, "type") == "bounding_box" else [polygon]
        return shape._replace(box=polygon, convention=TWO_CORNERS, outline=outline)
    if element.find("robndbox") is not None:  # roLabelImg's rotated box
        *box, radians = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        return shape._replace(box=box, convention=CENTRE_AND_SIZE, degrees=math.degrees(radians))
    if element.find("bndbox") is None:
        raise RegraftError(f"There is neither a <bndbox> nor a <polygon> in {place}. Give it one, or delete it.")
    left, top, right, bottom = numbers("bndbox", "xmin", "ymin", "xmax", "ymax")
    degrees = _text(element, "attributes/attribute[name='rotation']/value")  # as CVAT writes it
    if left == right or top == bottom:
        return shape._replace(fault="its box is empty")
    if max(left, top, right, bottom) > 1:  # the corners name the first and the last pixel, and count from 1
        left, top = left - 1, top - 1
    box = [left, top, right, bottom]
    return shape._replace(box=box, convention=TWO_CORNERS, degrees=number_in(degrees or 0, place))


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
