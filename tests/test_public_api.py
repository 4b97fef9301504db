"""What `help` and a type checker tell a user is true."""

import doctest
import inspect
import pkgutil
import runpy
import shutil
import typing
from dataclasses import fields
from importlib import import_module

import pytest
from helpers import ROOT, require_default_encoder

import regraft
from regraft.core import keywords, settings

COMMANDS = [name for name in regraft.__all__ if inspect.isfunction(getattr(regraft, name))]
WITH_EXAMPLES = [
    module.name
    for module in pkgutil.walk_packages(regraft.__path__, "regraft.")
    if not module.ispkg and ">>>" in module.module_finder.find_spec(module.name).loader.get_source(module.name)
]


@pytest.mark.hub
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_in_docstrings_run(name, photos, model_folder, tmp_path, monkeypatch):
    module = import_module(name)
    if "size=56" in inspect.getsource(module):
        require_default_encoder()
    shutil.copytree(photos, tmp_path / "photos"), shutil.copytree(model_folder, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_gives_the_arguments_the_result_and_an_example(name):
    command = getattr(regraft, name)
    assert all(part in command.__doc__ for part in ("Args:", "Returns:", ">>>"))
    assert not [argument for argument in inspect.signature(command).parameters if argument not in command.__doc__]


def test_the_keywords_and_the_manual_follow_from_the_declarations():
    for path, text in runpy.run_path(ROOT / "tools" / "write_settings.py")["updated_files"]().items():
        assert path.read_text("utf-8") == text, "Run: make settings"
    assert typing.get_type_hints(keywords.FitKeywords).keys() >= {field.name for field in fields(settings.FitSettings)}


def test_the_overloads_of_fit_take_every_keyword():
    named = inspect.signature(regraft.fit).parameters.keys() - {"data", "labels", "task", "settings"}
    assert named == keywords.FitArguments.__annotations__.keys() - keywords.FitKeywords.__annotations__.keys()
