import os
import shutil
import sys
import tempfile
from pathlib import Path

# Before anything reads them. Downloads stay where they were; regraft's own cache is new for each run of the tests.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"))
os.environ["XDG_CACHE_HOME"] = CACHE = tempfile.mkdtemp(prefix="regraft-tests-")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # where a test asks for more threads, they must not spin on a busy core

import pytest
import torch
from helpers import TINY, unavailable, write_classes

import regraft
import regraft.cli  # so that messages name flags in every test, whichever ran before
from regraft.core.allocator import collect_garbage_less_often, keep_freed_memory


def pytest_configure():
    """The command line does the same, for speed."""
    keep_freed_memory()
    collect_garbage_less_often()
    # Autograd counts the devices in its first pass. After an ONNX export it would find a stand-in GPU, start a thread
    # for it, and then refuse to work in the processes that tests fork.
    torch.ones(1, requires_grad=True).sum().backward()
    if sys.platform == "linux":  # where the tests of the wheel do the real thing
        os.fsync = os.fstat  # no test cuts the power, so none needs to wait for the disk


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def same_on_every_machine(request, monkeypatch):
    """Seeded, on the CPU and in float32, but for the tests that are about a GPU."""
    torch.manual_seed(0)
    if request.node.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@pytest.fixture
def without_charts(monkeypatch):
    """For tests that look at no chart. Drawing a report's charts takes longer than fitting the tiny encoder."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, file, **options: file.write("<svg></svg>"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """train/ and test/, with three classes of stripes."""
    root = tmp_path_factory.mktemp("photos")
    write_classes(root / "train", 12, seed=0)
    write_classes(root / "test", 6, seed=1)
    return root


@pytest.fixture(scope="session")
def model_folder(photos, tmp_path_factory):
    """The tiny encoder's default model of the photos' training split."""
    folder = tmp_path_factory.mktemp("model")
    regraft.fit(photos / "train", out=folder, precision="float32", **TINY)
    return folder


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # the GPU tests must run without it

    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        unavailable("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
