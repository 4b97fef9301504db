"""The largest input that regraft takes. Each limit is far above real use, and is checked before the costly work."""

from dataclasses import dataclass

from regraft.core.errors import RegraftError


@dataclass(frozen=True)
class Limit:
    """The largest allowed value of one quantity, and what to do about input that exceeds it."""

    most: int
    unit: str
    cure: str

    def check(self, value: int, subject: object) -> None:
        """Raise a RegraftError that names `subject` if `value` is over the limit."""
        if value > self.most:
            raise RegraftError(f"{subject} has {value:,} {self.unit}; the limit is {self.most:,}. {self.cure}")


PIXELS = Limit(500_000_000, "pixels", "Shrink it or cut it into tiles.")
IMAGES = Limit(50_000_000, "images", "Use a part of them.")
CLASSES = Limit(100_000, "classes", "Check that the labels are classes, not names of single images.")
PIXEL_CLASSES = Limit(255, "classes", "Check that the masks hold classes, and not a number for each object.")
CLASS_NAME = Limit(500, "characters", "Shorten it.")
TABLE_BYTES = Limit(4_000_000_000, "bytes", "Keep only the image and label columns, or use Parquet.")
WORKBOOK_BYTES = Limit(500_000_000, "bytes when unpacked", "Save the sheet of labels as CSV UTF-8.")
WORKBOOK_PACKING = Limit(100, "times its size when unpacked", "Save the sheet of labels as CSV UTF-8.")
COCO_BYTES = Limit(4_000_000_000, "bytes", "Use a part of its images.")
RECIPE_BYTES = Limit(1_000_000, "bytes", "Check that it is the recipe that you meant.")
TRIALS = Limit(10_000, "trials", "Split the study into several.")
CONFIG_BYTES = Limit(64_000_000, "bytes", "Check that regraft wrote it.")
FOLDER_DEPTH = Limit(64, "levels of folders", "Move the images higher up.")
REQUEST_BYTES = Limit(100_000_000, "bytes", "Send fewer or smaller images at a time.")
FIT_AGAIN = "Run `regraft fit` on the old and the new images together."
LEARNT_BYTES = Limit(1_000_000_000, "bytes", FIT_AGAIN)
