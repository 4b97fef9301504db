"""Calling regraft leaves the process as it found it."""

import logging
import os
import random
import signal
import subprocess
import sys
import threading
import warnings

import matplotlib
import numpy as np
import torch
from helpers import SMALL_PROJECTOR, TINY
from PIL import Image, ImageFile

import regraft

FABRIC_LOGGER = logging.getLogger("lightning_fabric.utilities.rank_zero")


def threads_of_a_new_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    return found


def state():
    return {
        "threads": (torch.get_num_threads(), threads_of_a_new_thread(), threading.active_count()),
        "cudnn": torch.backends.cudnn.benchmark,
        "modes": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "torch's generator": torch.get_rng_state().tolist(),
        "numpy's generator": (np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "python's generator": random.getstate(),
        "environment": dict(os.environ),
        "loggers": (FABRIC_LOGGER.level, logging.root.level, list(logging.root.handlers)),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "warnings": list(warnings.filters),
        "streams": (sys.stdout, sys.stderr, os.getcwd()),
        "numpy": np.geterr(),
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "matplotlib": {name: value for name, value in dict.items(matplotlib.rcParams) if name != "backend"},
    }


def test_the_commands_leave_the_process_as_they_found_it(photos, tmp_path, monkeypatch):
    small = TINY | {"encoder": "test_resnet", "stem_stride": 4}

    def commands(out):
        yield regraft.fit(photos, out=out / "model", **small)
        yield regraft.fit(photos, head="finetune", epochs=1, **small)
        yield regraft.predict(out / "model", photos / "test")
        yield regraft.pretrain(photos, out=out / "encoder", epochs=1, **small, **SMALL_PROJECTOR)
        yield regraft.diagnose(out / "encoder", photos, seen=photos, out=out / "diagnosis")

    # Other libraries set variables and warning filters when they are first imported, which is theirs to answer for.
    list(commands(tmp_path / "imports"))
    monkeypatch.setattr(FABRIC_LOGGER, "level", logging.DEBUG)
    torch.set_num_threads(2)  # so that inference has threads to share out
    try:
        before = state()
        changed = {name for _ in commands(tmp_path) for name, value in state().items() if value != before[name]}
    finally:
        torch.set_num_threads(1)
    assert not changed


def test_the_tasks_are_listed_without_pycocotools_which_a_cluster_may_lack():
    program = "import sys, regraft.tasks.registry; sys.exit('pycocotools' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
