"""The clips in a set of images. Labelling and learning list their frames, whereas predicting goes through each once."""

from dataclasses import replace

from regraft.core import limits
from regraft.core.budget import interval_in
from regraft.core.errors import RegraftError
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.images.clips import SECONDS_BETWEEN_EXAMPLES, frame_path, open_clip
from regraft.data.images.files import UnreadableError
from regraft.data.images.items import ClipItem, FileItem, Item


def has_clips(images: ImageSet) -> bool:
    return any(isinstance(item, ClipItem) for item in images.items)


def sampled(images: ImageSet, every: object) -> ImageSet:
    """Return the set with its clips marked to be predicted only at that interval."""
    seconds = interval_in(every)
    if not has_clips(images):
        raise RegraftError(f"--every picks frames from clips, and {images.origin} gives none. Leave --every out.")
    items = [replace(item, every=seconds) if isinstance(item, ClipItem) else item for item in images.items]
    return replace(images, items=items)


def as_frames(images: ImageSet, every: float = SECONDS_BETWEEN_EXAMPLES) -> ImageSet:
    """Return the set with a frame for every so many seconds in place of each clip. They take the clip's label."""
    if not has_clips(images):
        return images
    items: list[Item] = []
    rows, skipped = [], list(images.skipped)
    for row, item in enumerate(images.items):
        own = _frames_of(item, every, skipped) if isinstance(item, ClipItem) else [item]
        items += own
        rows += [row] * len(own)
        limits.IMAGES.check(len(items), images.origin)
    return replace(images, items=items, labels=images.labels[rows], skipped=tuple(skipped))


def _frames_of(item: ClipItem, every: float, skipped: list[Skipped]) -> list[Item]:
    try:
        with open_clip(item.path) as clip:
            times, is_damaged = clip.times(every)
        if not times:
            raise UnreadableError("it holds no frames")
    except UnreadableError as error:
        return [replace(item, fault=str(error))]  # so that it is counted and named among the unreadable images
    if is_damaged:
        skipped.append(Skipped(item.name, f"a part of it, as it is cut off or damaged; it ends at {times[-1]:g} s"))
    return [FileItem(frame_path(item.path, time), item.group) for time in times]
