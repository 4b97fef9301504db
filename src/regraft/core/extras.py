"""Packages that only some features need."""

from importlib.util import find_spec

from regraft.core.errors import RegraftError

# The extras of pyproject.toml: for each, its packages and the module that each package provides.
EXTRAS = {
    "excel": {"openpyxl": "openpyxl"},
    "export": {"onnx": "onnx", "onnxscript": "onnxscript", "onnxruntime": "onnxruntime"},
    "heic": {"pillow-heif": "pillow_heif"},
    "video": {"av": "av"},
}


def _missing_packages(extra: str) -> list[str]:
    return [package for package, module in EXTRAS[extra].items() if find_spec(module) is None]


def has_extra(extra: str) -> bool:
    return not _missing_packages(extra)


def install_command(extra: str) -> str:
    """Return the command that installs what is missing of `extra`, or all of it if nothing is.

    It names the packages themselves, because the name regraft on the package index is not ours.
    """
    return f"pip install {' '.join(_missing_packages(extra) or EXTRAS[extra])}"


def require_extra(extra: str) -> None:
    """Raise an error that gives the command to install `extra`, unless its packages are all there."""
    if missing := _missing_packages(extra):
        raise RegraftError(f"This needs {', '.join(missing)}. Run: {install_command(extra)}")
