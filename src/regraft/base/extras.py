"""Packages that only some features need."""

from importlib.util import find_spec

from regraft.base.errors import RegraftError

_PACKAGES = {
    "detect": ("torchvision", "pycocotools"),
    "excel": ("openpyxl",),
    "export": ("onnx", "onnxscript", "onnxruntime"),
}


def require_extra(extra: str) -> None:
    if missing := [name for name in _PACKAGES[extra] if find_spec(name) is None]:
        raise RegraftError(f'This needs {", ".join(missing)}. Run: pip install "regraft[{extra}]"')
