"""The manual's examples run, and its lists are complete."""

import ast
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import (
    measured_set,
    require_default_encoder,
    striped_set,
    tagged_set,
    write_classes,
    write_clip,
    write_labelled,
    write_painted,
    write_parts,
    write_scenes,
)
from typer.testing import CliRunner

from regraft.cli import app
from regraft.core.recipes import pinned_settings, shipped_recipes
from regraft.core.settings import FitSettings, PretrainSettings
from regraft.networks.augment.presets import ALIASES, PRESETS
from regraft.networks.encoders import published
from regraft.research.studies.config import read_study, shipped_studies
from regraft.tasks.detection.settings import DetectSettings
from regraft.tasks.whole_image.search import loop

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [
        "fitting.md",
        "pretraining.md",
        "diagnosing.md",
        "python.md",
        "search.md",
        "tags-and-numbers.md",
        "detection.md",
        "defects.md",
        "segmentation.md",
        "input.md",
        "exporting.md",
        "distilling.md",
        "updating.md",
        "serving.md",
        "studies.md",
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """Those of the README and the tutorial run from the wheel, in tests/install."""
    require_default_encoder()
    monkeypatch.setattr(published, "USUAL_SIZE", 42)  # the default encoder's, for speed
    monkeypatch.setattr(loop, "TIMED", loop.QUICK)  # larger networks take long to open, and have tests of their own
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos" / "train", 2), write_classes(tmp_path / "photos" / "test", 1, seed=1)
    write_classes(tmp_path / "photos" / "more", 2, seed=2)
    write_scenes(tmp_path / "scenes" / "train", 2), write_scenes(tmp_path / "scenes" / "test", 1, seed=1)
    write_labelled(tmp_path / "tagged", *tagged_set(4)), write_labelled(tmp_path / "measured", *measured_set(4))
    write_parts(tmp_path / "parts" / "train", 3, 1), write_parts(tmp_path / "parts" / "test", 1, 1, seed=1)
    if page == "serving.md":
        write_clip(tmp_path / "walk.mp4", striped_set(1)[0])
    if page == "segmentation.md":
        write_painted(tmp_path / "leaves" / "train", 2), write_painted(tmp_path / "leaves" / "test", 1, seed=1)
    commands = [
        shlex.split(line) for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("regraft")
    ]
    assert commands or blocks(page, "python")
    for words in commands:
        assert CliRunner().invoke(app, words[1:], catch_exceptions=False).exit_code == 0
    exec("\n".join(blocks(page, "python")), {})


def test_the_example_recipe_is_valid(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("settings.md", "toml")[0])
    assert pinned_settings("pretrain", PretrainSettings, tmp_path / "mine.toml", {})["objective"] == "byol"


def test_the_example_study_is_valid_and_every_shipped_one_is_listed(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("studies.md", "toml")[0])
    assert len(read_study(tmp_path / "mine.toml", "small").trials) == 8
    assert not [name for name in shipped_studies() if f"`{name}`" not in PAGES["studies.md"]]


def test_every_setting_recipe_and_preset_is_described():
    settings = [field.name for kind in (FitSettings, PretrainSettings) for field in fields(kind)]
    assert not [name for name in (*settings, *shipped_recipes()) if f"`{name}`" not in PAGES["settings.md"]]
    both = PAGES["settings.md"] + PAGES["detection.md"]
    assert not [field.name for field in fields(DetectSettings) if f"`{field.name}`" not in both]
    assert not [name for name in (*PRESETS, *ALIASES) if f"`{name}`" not in PAGES["pretraining.md"]]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT if page == "README.md" else ROOT / "docs") / (file or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target.name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_whatever_the_benchmarks_import_from_regraft_exists():
    """They need real data and hours, so nothing else notices when a name that they use has moved."""
    nodes = [node for path in ROOT.glob("benchmarks/*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("regraft")]
    assert imports
    for node in imports:
        exec(ast.unparse(node), {})
