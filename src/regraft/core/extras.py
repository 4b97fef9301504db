"""Packages that only some features need."""

from importlib.util import find_spec

from regraft.core.errors import RegraftError

_PACKAGES = {
    "excel": ("openpyxl",),
    "export": ("onnx", "onnxscript", "onnxruntime"),
    "heic": ("pillow_heif",),
}


def require_extra(extra: str) -> None:
    """Raise an error that gives the command to install `extra`, unless its packages are all there."""
    missing = [name for name in _PACKAGES[extra] if find_spec(name) is None]
    if missing:
        raise RegraftError(f'This needs {", ".join(missing)}. Run: pip install "regraft[{extra}]"')
