"""Runs Python scripts inside the environment under test, one for each line of input, and prints each exit code.

Each script gets a process of its own that has imported nothing of regraft's. It is forked from this one, which spares
it the seconds that the largest libraries take to import.
"""

import gc
import json
import multiprocessing
import os
import runpy
import sys
from importlib import import_module


def run(words, folder, packages, streams):
    for stream, path in zip((sys.stdout, sys.stderr), streams, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream.fileno())
    os.chdir(folder)
    sys.path += packages
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for library in ("timm", "sklearn.metrics", "matplotlib.figure"):
        import_module(library)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        process = multiprocessing.get_context("fork").Process(target=run, kwargs=json.loads(line))
        process.start()
        process.join()
        print(process.exitcode, flush=True)
