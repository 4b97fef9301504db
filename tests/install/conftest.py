"""A new environment with regraft's wheel, in which nothing else can be imported but what the wheel requires.

Those packages are links to the ones that the tests run on, so nothing large is installed twice.
"""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from helpers import ROOT, unavailable
from packaging.requirements import Requirement
from sharing import made_once


def required_by(distribution, extra=""):
    requirements = map(Requirement, distribution.requires or [])
    return [each for each in requirements if not each.marker or each.marker.evaluate({"extra": extra})]


def link_packages(requirements, folder):
    """Link the packages that pip would install for these requirements into `folder`."""
    folder.mkdir(exist_ok=True)
    waiting, seen = list(requirements), set()
    while waiting:
        if (requirement := waiting.pop()) in seen:
            continue
        seen.add(requirement)
        package = metadata.distribution(requirement.name)
        waiting += [each for extra in ("", *requirement.extras) for each in required_by(package, extra)]
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__", *os.listdir(folder)}:
            (folder / name).symlink_to(package.locate_file(name))
    return folder


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


def regraft_in(environment):
    (wheel,) = metadata.distributions(name="regraft", path=[str(site_packages(environment))])
    return wheel


def install(environment):
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    result = subprocess.run([*pip, "install", "--no-deps", ROOT], env=outside(), capture_output=True, text=True)
    if "No matching distribution found for hatchling" in result.stderr:
        unavailable("needs a package index to build the wheel")
    assert result.returncode == 0, result.stderr
    link_packages(required_by(regraft_in(environment)), site_packages(environment))


def outside():
    """Return the environment variables, without one that could lead back to the checkout."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    return made_once(tmp_path_factory, "plain-install", install)


@pytest.fixture(scope="session")
def wheel(environment):
    return regraft_in(environment)


@pytest.fixture(scope="session")
def starter(environment):
    words = [environment / "bin" / "python", "-P", Path(__file__).with_name("starter.py")]
    with subprocess.Popen(words, env=outside(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture
def terminal(environment, starter, tmp_path, tmp_path_factory):
    """Run a command as someone would who has activated the environment, and is in the folder `tmp_path`.

    It knows `regraft …`, `python SCRIPT …` and `pip install PACKAGE …`. What that installs lasts for one test.
    """
    own = tmp_path_factory.mktemp("terminal")
    streams, packages = [own / "stdout", own / "stderr"], []

    def run(*words):
        program, *arguments = map(str, words)
        if program == "pip":
            assert arguments[0] == "install"
            return packages.append(link_packages(map(Requirement, arguments[1:]), own / "packages"))
        script = arguments if program == "python" else [environment / "bin" / program, *arguments]
        order = {"words": script, "folder": tmp_path, "packages": packages, "streams": streams}
        print(json.dumps(order, default=str), file=starter.stdin, flush=True)
        code = int(starter.stdout.readline())
        return subprocess.CompletedProcess(words, code, *(path.read_text(encoding="utf-8") for path in streams))

    return run
