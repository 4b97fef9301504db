"""The named augmentations. The names that the papers use are aliases."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from regraft.core.errors import look_up


@dataclass(frozen=True)
class View:
    """The augmentation steps that make one view, in the order in which they run. Each `_chance` is a probability."""

    turn_source: float = 0  # each `turn_` is the largest angle of a rotation, in degrees; this one precedes the crop
    cutout_chance: float = 0
    crop: Literal["whole", "centre", "shifted", "random"] = "whole"
    crop_area: tuple[float, float] = (0.08, 1.0)  # the least and greatest share of the image in a random crop
    flip_chance: float = 0
    turn_crop: float = 0  # a rotation before the colour changes
    jitter: tuple[float, float, float, float] = (0, 0, 0, 0)  # brightness, contrast, saturation, hue
    jitter_chance: float = 0
    grey_chance: float = 0
    blur_chance: float = 0
    solarise_chance: float = 0
    turn_view: float = 0  # a rotation after them


@dataclass(frozen=True)
class Preset:
    """An augmentation, for objectives that take one view of an image or two."""

    first: View
    second: View | None = None  # only if the second view differs from the first
    normalise: bool = True  # applies to an untrained encoder; a pretrained one keeps its own normalisation

    def view(self, number: int) -> View:
        """Return the steps of a view, counting from 0."""
        return self.second if number and self.second else self.first

    def changed(self, **steps: Any) -> "Preset":
        """Return the preset with the given steps changed in both views."""
        second = replace(self.second, **steps) if self.second else None
        return replace(self, first=replace(self.first, **steps), second=second)


PLAIN = View()
_CROP_FLIP = View(crop="random", flip_chance=0.5)
_COLOUR = replace(_CROP_FLIP, jitter=(0.4, 0.4, 0.4, 0.1), jitter_chance=0.8, grey_chance=0.2)
_BYOL = replace(_COLOUR, jitter=(0.4, 0.4, 0.2, 0.1))
_SOLARISE = Preset(replace(_COLOUR, blur_chance=0.5, solarise_chance=0.2))
_WIDE_CROP = Preset(View(crop="random", crop_area=(0.05, 1.0)))
_SHIFT_FLIP = Preset(View(crop="shifted", flip_chance=0.5))

PRESETS = {
    "none": Preset(PLAIN),
    "centre-crop": Preset(View(crop="centre")),
    "gentle-crop": Preset(View(crop="random", crop_area=(0.6, 1.0))),
    "crop-flip": Preset(_CROP_FLIP),
    "crop-jitter-flip": Preset(replace(_CROP_FLIP, jitter=(0.4, 0.4, 0.4, 0), jitter_chance=1)),
    "crop-colour-blur": Preset(replace(_COLOUR, crop_area=(0.2, 1.0), blur_chance=0.5)),
    "crop-colour": Preset(replace(_COLOUR, crop_area=(0.2, 1.0), jitter=(0.4, 0.4, 0.4, 0.4), jitter_chance=1)),
    "blur-or-solarise": Preset(replace(_BYOL, blur_chance=1), replace(_BYOL, blur_chance=0.1, solarise_chance=0.2)),
    "strong-colour": Preset(replace(_COLOUR, jitter=(0.8, 0.8, 0.8, 0.2), blur_chance=0.2)),
    "solarise": _SOLARISE,
    "solarise-turn": _SOLARISE.changed(turn_source=15),
    "solarise-cutout": _SOLARISE.changed(cutout_chance=0.5),
    "solarise-turn-cutout": _SOLARISE.changed(turn_source=15, cutout_chance=0.5),
    "solarise-unnormalised": replace(_SOLARISE, normalise=False),
    "wide-crop": _WIDE_CROP,
    "wide-crop-turn": _WIDE_CROP.changed(turn_crop=15),
    "wide-crop-turn-blur": _WIDE_CROP.changed(turn_crop=15, blur_chance=0.2),
    "shift-flip": _SHIFT_FLIP,
    "shift-flip-blur": _SHIFT_FLIP.changed(blur_chance=0.2),
    "shift-flip-blur-turn": _SHIFT_FLIP.changed(blur_chance=0.2, turn_view=15),
}
ALIASES = {
    "byol": "blur-or-solarise",
    "moco-v1": "crop-colour",
    "moco-v2": "crop-colour-blur",
    "supcon": "crop-colour-blur",
    "baseline": "strong-colour",
    "aug_1": "solarise",
    "aug_2": "solarise-turn",
    "aug_3": "solarise-cutout",
    "aug_4": "solarise-turn-cutout",
    "aug_5": "solarise-unnormalised",
    "supervised_0": "wide-crop",
    "supervised_1": "wide-crop-turn",
    "supervised_2": "wide-crop-turn-blur",
    "supervised_3": "shift-flip",
    "supervised_4": "shift-flip-blur",
    "supervised_5": "shift-flip-blur-turn",
}
_REMOVALS = {f"no-{step}": f"{step}_chance" for step in ("flip", "jitter", "grey", "blur", "solarise", "cutout")}


def preset_named(text: str) -> Preset:
    """Return the named preset, without the steps that the text turns off, as in `byol,no-blur,no-grey`."""
    name, *removals = (part.strip() for part in text.split(","))
    preset = look_up("augmentation", name, PRESETS | {alias: PRESETS[full] for alias, full in ALIASES.items()})
    return preset.changed(**{look_up("change to an augmentation", removal, _REMOVALS): 0 for removal in removals})
