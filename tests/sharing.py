"""Work that several tests need is done once in a run of the tests, whichever of pytest's workers asks first."""

import os
import shutil

from filelock import FileLock


def run_folder(tmp_path_factory):
    """Return the temporary folder that all workers of this run have in common."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


def made_once(tmp_path_factory, name, make):
    """Return the folder of that name, which `make(folder)` has filled. Tests must not change what is in it."""
    root = run_folder(tmp_path_factory)
    folder, done = root / name, root / f"{name}.done"
    with FileLock(root / f"{name}.lock"):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)  # what a failed attempt has left
            folder.mkdir()
            make(folder)
            done.touch()
    return folder
