"""A study's maps of features and pictures of channels, a section for each trial."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from regraft.report.figures import Picture
from regraft.report.page import Section, write_page
from regraft.research.diagnosis.page import map_chart
from regraft.research.diagnosis.profile import FeatureMap


def write_pictures(path: Path, title: str, results: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """Write a page for the trials, given by name, whose results hold pictures. Without any, write nothing."""
    sections = []
    for trial, result in results:
        maps = [map_chart(trial, _feature_map(stored)) for stored in result.get("maps", ())]
        channels = [Picture(address, [caption]) for caption, address in result.get("channels", ())]
        if maps or channels:
            sections.append(Section(trial, "", maps, pictures=channels))
    if sections:
        write_page(path, "regraft study", title, sections, [])


def _feature_map(stored: dict[str, Any]) -> FeatureMap:
    return FeatureMap([(name, np.array(points)) for name, points in stored["classes"]], stored["seen"])
