"""What the benchmarks share: where the data lies, and how a result is recorded."""

import argparse
import json
import os
import platform
import sys
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"
TASKS = ("aerial", "characters", "flowers", "sketches", "steel", "textures")


def arguments(description: str | None, data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("data", type=Path, help="the folder that docs/results.md describes")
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
    text = json.dumps(content | {"figures": figures}, indent=1)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(text + "\n")
    print(text)
