"""What the benchmarks share: where the data lies, and how a result is recorded."""

import argparse
import csv
import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import torch
from huggingface_hub.constants import HF_HOME

import regraft
from regraft.core.files import write_json
from regraft.features.tiled import TiledBranch

RESULTS = Path(__file__).parent / "results"
TASKS = ("aerial", "characters", "flowers", "sketches", "steel", "textures")


def arguments(description: str | None, data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("data", type=Path, help="the folder that benchmarks/README.md describes")
    return parser


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    bfloat16 = "with" if torch.cpu._is_avx512_bf16_supported() else "no"
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    threads = f"{torch.get_num_threads()} of {os.cpu_count()} cores"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {bfloat16} bfloat16), {threads}{gpu}"


def record(name: str, figures: object) -> None:
    """Print the figures, and keep them in results/NAME.json with what they were measured on."""
    flags = [word for word in sys.argv[1:] if os.sep not in word]
    content = {"script": Path(sys.argv[0]).name, "flags": flags, "hardware": hardware(), "torch": torch.__version__}
    rounded = json.loads(json.dumps(figures), parse_float=lambda number: round(float(number), 6))
    text = json.dumps(content | {"figures": rounded}, indent=1)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(text + "\n")
    print(text)


def remembered(path: Path, work: Callable[[], Any]) -> Any:
    """The result of `work`, kept in a file so that a long benchmark resumes."""
    if not path.exists():
        write_json(path, work())
    return json.loads(path.read_text())


def over_seeds(measure: Callable[[int], dict], seeds: range, prefix: str) -> dict[str, list]:
    """Each figure of `measure` as a list over the seeds. A finished run is kept in "PREFIX SEED.json"."""
    rows = [remembered(Path(f"{prefix} {seed}.json"), partial(measure, seed)) for seed in seeds]
    return {key: [row[key] for row in rows] for key in rows[0]}


def let_write_cache(model: regraft.Model) -> None:
    """A model only reads the cache of features. Let it write there too, so that the next arm need not extract them."""
    model.cache = "read-write"


def remembering_patches() -> AbstractContextManager[object]:
    """Extract the default encoder's patches of the same tiles once, however many fits read them."""
    known, extract = {}, TiledBranch.of_tiles

    def of_tiles(branch, tiles):
        if not branch.branch.encoder.is_transformer:  # a student
            return extract(branch, tiles)
        key = hashlib.sha256(tiles.numpy().tobytes()).digest()
        if key not in known:
            known[key] = extract(branch, tiles)
        return known[key]

    return mock.patch.object(TiledBranch, "of_tiles", of_tiles)


def parquet_rows(path: Path, each: int) -> tuple[list[bytes], list[int]]:
    """The encoded images and labels of the first few rows of each class."""
    table = pq.read_table(path)
    labels = table["label"].to_numpy()
    rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:each] for label in np.unique(labels)]))
    return [cell["bytes"] for cell in table["image"].take(rows).to_pylist()], labels[rows].tolist()


def as_files(path: Path, each: int, folder: Path) -> Path:
    for number, (content, label) in enumerate(zip(*parquet_rows(path, each), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        (folder / str(label) / f"{number}.jpg").write_bytes(content)
    return folder


def cache_in(folder: Path) -> AbstractContextManager[object]:
    """Downloads stay where they are."""
    return mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder.resolve() / "cache"), HF_HOME=HF_HOME)


@contextmanager
def empty_cache() -> Iterator[Path]:
    """A scratch folder, in which regraft also keeps its cache for the length of the block."""
    with tempfile.TemporaryDirectory() as folder, cache_in(Path(folder)):
        yield Path(folder)


def command(*words: object) -> tuple[str, float]:
    """What `regraft WORDS` prints, and the seconds that it takes."""
    started = time.perf_counter()
    result = subprocess.run([sys.executable, "-m", "regraft", *map(str, words)], stdout=subprocess.PIPE, check=True)
    return result.stdout.decode(), time.perf_counter() - started


def revealed(task: Path) -> tuple[list[str], list[str]]:
    """A task's unlabelled images with their true classes, for drawing other splits."""
    with (task / "unlabelled.csv").open() as table:
        rows = list(csv.DictReader(table))
    return [str(task / row["file"]) for row in rows], [row["label"] for row in rows]


def pool(task: Path) -> tuple[np.ndarray, np.ndarray]:
    """The files and the true classes of a task's training and unlabelled images together."""
    labelled, (files, labels) = sorted(task.glob("train/*/*")), revealed(task)
    return np.array([*map(str, labelled), *files]), np.array([*(file.parent.name for file in labelled), *labels])


def redrawn_split(task: Path, labels: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """Rows of the pool: as many labelled ones as the task has, then six tenths of the rest, and the remainder."""
    by_class = [random.permutation(np.flatnonzero(labels == name)) for name in np.unique(labels)]
    shots = len(list(task.glob("train/*/*"))) // len(by_class)
    parts = [np.split(rows, [shots, shots + int(0.6 * (len(rows) - shots))]) for rows in by_class]
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def accuracy(files, labels, train, scored, **settings):
    return fitted_and_scored(files, labels, train, scored, **settings).validation.accuracy


def fitted_and_scored(files, labels, train, scored, **settings):
    """The scored images go in as a validation split, which steers nothing and whose features are cached."""
    with tempfile.TemporaryDirectory() as folder:
        for split, rows in (("train", train), ("val", scored)):
            for row in rows:
                link = Path(folder, split, labels[row], f"{row}{Path(files[row]).suffix}")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(Path(files[row]).resolve())
        return regraft.fit(folder, **settings)
