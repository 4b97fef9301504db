"""regraft on scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI), with ten labels a class.

Usage: python examples/digits.py FOLDER
"""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def write_digits(folder: Path) -> None:
    digits = load_digits()
    for digit in range(10):
        rows = np.random.default_rng(digit).permutation(np.flatnonzero(digits.target == digit))
        places = {f"train/{digit}": rows[:10], f"test/{digit}": rows[10:30], "new": rows[30:31]}
        for place, chosen in places.items():
            (folder / place).mkdir(parents=True, exist_ok=True)
            for row in chosen:
                name = f"a-{digit}.png" if place == "new" else f"{row}.png"
                Image.fromarray((255 - digits.images[row] * 255 / 16).astype(np.uint8)).save(folder / place / name)


def regraft(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ regraft {shlex.join(words)}", flush=True)
    if code := subprocess.run([sys.executable, "-m", "regraft", *words]).returncode:
        sys.exit(code)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "demo")
    write_digits(folder)
    regraft("fit", folder / "train", "--size", 112, "--out", folder / "model", "--overwrite")
    regraft("predict", folder / "model", folder / "new")
    regraft("evaluate", folder / "model", folder / "test")
    print(f"\nOpen {folder / 'model' / 'report.html'} to see why.")
