"""An encoder as a folder that `timm.create_model("local-dir:FOLDER", pretrained=True)` loads."""

from pathlib import Path
from typing import Any

from safetensors.torch import save

from regraft.base.files import write_bytes, write_json
from regraft.networks.architectures import OWN, regraft_network, timm_options
from regraft.networks.encoder import Encoder


def is_timms_own(encoder: Encoder) -> bool:
    return encoder.spec.architecture not in OWN and encoder.spec.stem_stride == 4


def write_timm_folder(encoder: Encoder, folder: Path) -> None:
    spec = encoder.spec
    architecture, arguments = spec.architecture, timm_options(spec.architecture, spec.size)
    if not is_timms_own(encoder):
        architecture = regraft_network.__name__
        arguments = {"network": spec.architecture, "size": spec.size, "stem_stride": spec.stem_stride}
    preprocessing: dict[str, Any] = {"input_size": [3, spec.size, spec.size], "mean": spec.mean, "std": spec.std}
    preprocessing |= {"interpolation": "bicubic", "crop_pct": 1.0, "crop_mode": "squash", "num_classes": 0}
    write_bytes(folder / "model.safetensors", save({k: v.contiguous() for k, v in encoder.net.state_dict().items()}))
    config = {"architecture": architecture, "num_classes": 0, "model_args": arguments, "pretrained_cfg": preprocessing}
    write_json(folder / "config.json", config)
