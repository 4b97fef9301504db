"""regraft as a newcomer meets it: installed from its wheel, outside the checkout, and without the tests' packages."""

import ast
import csv
import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import openpyxl
import pillow_heif
import pytest
from helpers import (
    ROOT,
    TINY_FLAGS,
    require_default_encoder,
    striped_set,
    write_classes,
    write_clip,
    write_parts,
    write_scenes,
)
from killer import forks
from packaging.requirements import Requirement
from PIL import Image

pytestmark = forks

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {
    extra: [Requirement(each).name for each in requirements]
    for extra, requirements in PROJECT["optional-dependencies"].items()
    if extra not in ("dev", "benchmarks")
}


def output_of(result):
    assert result.returncode == 0, f"{result.args}\n{result.stderr}"
    return result.stdout


def python(terminal, folder, code):
    (folder / "script.py").write_text(code, encoding="utf-8")
    return output_of(terminal("python", "script.py"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run_commands(terminal, page):
    """Return what the page's `regraft` commands print."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("regraft")]
    return "".join(output_of(terminal(*shlex.split(line, comments=True))) for line in lines)


def rows_of(table):
    return list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))


def importable(terminal, folder, modules):
    code = f"from importlib.util import find_spec\nprint(*filter(find_spec, {sorted(modules)}))"
    return set(python(terminal, folder, code).split())


def test_neither_the_checkout_nor_the_tests_packages_can_be_imported(terminal, environment, tmp_path):
    assert Path(python(terminal, tmp_path, "import regraft\nprint(regraft.__file__)")).is_relative_to(environment)
    assert importable(terminal, tmp_path, ["torch", "pytest", "pandas", "onnx", "openpyxl", "av", "helpers"]) == {
        "torch"
    }


def test_the_wheel_has_every_file_and_the_changelogs_newest_version(terminal, wheel):
    """The build leaves out whatever .gitignore matches, which an editable install would hide."""
    files = [path.relative_to(ROOT / "src") for path in (ROOT / "src" / "regraft").rglob("[!.]*") if path.is_file()]
    assert not [path for path in files if "__pycache__" not in path.parts and not wheel.locate_file(path).exists()]
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)[1]
    assert (wheel.version, output_of(terminal("regraft", "--version"))) == (newest, f"regraft {newest}\n")


def test_whatever_the_source_imports_comes_with_the_wheel_or_an_extra(terminal, tmp_path):
    """This also sees the imports inside functions that no command here reaches."""
    nodes = [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    modules = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    modules.discard("lightning")  # tried only where lightning_fabric is missing
    terminal("pip", "install", *(package for packages in EXTRAS.values() for package in packages))
    assert importable(terminal, tmp_path, modules) == modules


@pytest.mark.hub
def test_the_readmes_commands(terminal, tmp_path):
    require_default_encoder()
    write_classes(tmp_path / "photos" / "train", 2), write_classes(tmp_path / "photos" / "test", 1, seed=1)
    run_commands(terminal, "README.md")
    rows = rows_of(tmp_path / "predictions.csv")
    assert [(Path(row["file"]).parent.name, row["label"]) for row in rows] == [
        (name, name) for name in ("across", "checks", "down")
    ]
    assert (tmp_path / "model" / "report.html").exists()


@pytest.mark.hub
def test_the_demo_and_the_tutorial(terminal, tmp_path):
    require_default_encoder()
    (demo,) = re.findall(r"^demo:.*\n\t\$\(BIN\)/(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    assert "report.html" in output_of(terminal(*shlex.split(demo)))
    stated = re.search(r"Validation accuracy: ([\d.]+)%", run_commands(terminal, "docs/tutorial.md"))
    assert 80 <= float(stated[1]) <= 95  # as the tutorial tells its reader to expect
    assert sum(row["file"].endswith(f"a-{row['label']}.png") for row in rows_of(tmp_path / "answers.csv")) >= 7
    assert python(terminal, tmp_path, "\n".join(blocks("docs/tutorial.md", "python"))).split()[0] == "7"


def test_defects_and_objects_need_no_extra(terminal, tmp_path):
    write_parts(tmp_path / "parts", 3, 1), write_scenes(tmp_path / "scenes", 2)
    for data, flags in (("parts", ["--task", "anomaly"]), ("scenes", ["--epochs", 1])):
        output_of(terminal("regraft", "fit", data, *flags, *TINY_FLAGS, "--out", f"{data}-model"))
        assert json.loads(output_of(terminal("regraft", "evaluate", f"{data}-model", data, "--json")))["images"] > 0


def fit_from_a_workbook(folder, model):
    write_classes(folder / "photos", 2)
    book = openpyxl.Workbook()
    book.active.append(["file", "label"])
    for path in (folder / "photos").glob("*/*.png"):
        book.active.append([f"{path.parent.name}/{path.name}", path.parent.name])
    book.save(folder / "labels.xlsx")
    return ["fit", "photos", "--labels", "labels.xlsx", *TINY_FLAGS, "--out", "result"]


def fit_from_heic_files(folder, model):
    for path in list(write_classes(folder / "photos", 2).glob("*/*.png")):
        pillow_heif.from_pillow(Image.open(path)).save(path.with_suffix(".heic"))
        path.unlink()
    return ["fit", "photos", *TINY_FLAGS, "--out", "result"]


def export_to_onnx(folder, model):
    return ["export", model, "--out", "result.onnx"]


def predict_a_clip(folder, model):
    write_clip(folder / "clip.mp4", striped_set(1)[0])
    return ["predict", model, "clip.mp4", "--out", "result.csv"]


# For each extra, a function that writes the input of its job, and returns the command, whose last word is its output.
JOBS = {"excel": fit_from_a_workbook, "export": export_to_onnx, "heic": fit_from_heic_files, "video": predict_a_clip}


@pytest.mark.parametrize("extra", EXTRAS)
def test_without_an_extra_one_message_gives_the_command_after_which_its_job_runs(
    extra, terminal, model_folder, tmp_path
):
    words = JOBS[extra](tmp_path, model_folder)
    before = set(tmp_path.rglob("*"))
    refused = terminal("regraft", *words)
    *understood, error = refused.stderr.splitlines()
    assert (refused.returncode, refused.stdout, error.split()[0]) == (1, "", "Error:"), refused.stderr
    assert not [line for line in understood if "pip install" in line or "Traceback" in line]
    assert set(tmp_path.rglob("*")) == before
    (cure,) = set(re.findall(r"pip install(?: [\w-]+)+", error))
    assert cure.split()[2:] == EXTRAS[extra]
    terminal(*cure.split())
    output_of(terminal("regraft", *words))
    assert (tmp_path / words[-1]).exists()
