"""How time and memory grow with the data, on generated images and features. Linux only.

Memory is the peak of the process's own, anonymous pages. Pages of mapped files belong to the system, which drops them
when it needs room.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import arguments, empty_cache, record
from PIL import Image

NARROW = ["--encoder", "resnet10-narrow", "--scratch"]
MEASURES = """
import sys, numpy as np
from regraft import metrics
features = np.load(sys.argv[1], mmap_mode="r")
labels = np.arange(len(features)) % 1000
metrics.discriminative_ratio(features, labels), metrics.feature_mixtureness(features, labels, range(348))
metrics.feature_redundancy(features), metrics.logme(features, labels)
"""


def watched(*words):
    started, peak = time.perf_counter(), 0
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        own = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max(peak, int(own[1]) if own else 0)
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{words} failed")
    return {"seconds": round(time.perf_counter() - started, 1), "megabytes": round(peak * 1024 / 1e6)}


def generated(folder, count, classes):
    """Each class is a pattern of its own under noise."""
    random = np.random.default_rng(0)
    patterns = random.integers(0, 192, (classes, 4, 4, 3), np.uint8).repeat(4, axis=1).repeat(4, axis=2)
    for label in range(classes):
        (folder / str(label)).mkdir(parents=True)
        for number, noise in enumerate(random.integers(0, 64, (count // classes, 16, 16, 3), np.uint8)):
            Image.fromarray(patterns[label] + noise).save(folder / str(label) / f"{number}.jpg")
    return folder


def growth(scratch):
    (recipe := scratch / "recipe.toml").write_text(
        "projector_hidden = 256\nstem_stride = 4\nepochs = 1\nbatch_size = 256\n"
    )
    small, figures = generated(scratch / "few", 100, 10), {"pretrain": {}, "predict": {}}
    pretrain = [
        "-m",
        "regraft",
        "pretrain",
        *NARROW,
        "--size",
        32,
        "--recipe",
        recipe,
        "--overwrite",
        "--out",
        scratch / "e",
    ]
    watched(*pretrain, small)  # compiles the kernel
    watched("-m", "regraft", "fit", small, "--encoder", scratch / "e", "--out", scratch / "m")
    for count in (20_000, 200_000):
        folder = generated(scratch / str(count), count, 10)
        figures["pretrain"][count] = watched(*pretrain, folder)
        figures["predict"][count] = watched("-m", "regraft", "predict", scratch / "m", folder)
    return figures


def many_classes(scratch):
    """With the default encoder's 1,920 joined features, at a size that makes their extraction quick."""
    folder = generated(scratch / "images", 50_000, 1000)
    return watched("-m", "regraft", "fit", folder, "--size", 14, "--out", scratch / "model")


def measures(scratch):
    features = np.lib.format.open_memmap(scratch / "features.npy", "w+", np.float16, (1_300_000, 2048))
    block = np.random.default_rng(0).random((10_400, 2048), np.float32).astype(np.float16)
    for start in range(0, len(features), len(block)):
        features[start : start + len(block)] = block
    features.flush()
    return watched("-c", MEASURES, scratch / "features.npy")


BENCHMARKS = {"growth": growth, "many-classes": many_classes, "measures": measures}

if __name__ == "__main__":
    parser = arguments(__doc__, data=False)
    parser.add_argument("names", nargs="*", metavar="|".join(BENCHMARKS))
    for name in parser.parse_args().names or BENCHMARKS:
        with empty_cache() as scratch:
            record(f"scale-{name}", BENCHMARKS[name](scratch))
