"""An encoder as a folder that `timm.create_model("local-dir:FOLDER", pretrained=True)` loads."""

from pathlib import Path
from typing import Any

from safetensors.torch import save

from regraft.core.files import write_bytes, write_json
from regraft.core.folders import written_together
from regraft.networks.encoders.architectures import OWN, regraft_network, timm_options
from regraft.networks.encoders.encoder import Encoder


def is_timms_own(encoder: Encoder) -> bool:
    """Return whether timm can build the encoder without regraft."""
    return encoder.spec.architecture not in (*OWN, regraft_network.__name__) and encoder.spec.stem_stride == 4


def write_timm_folder(encoder: Encoder, folder: Path) -> None:
    """Write the weights and the config as one step."""
    spec = encoder.spec
    if spec.architecture in OWN or spec.stem_stride != 4:
        architecture = regraft_network.__name__
        model_args: dict[str, Any] = {"network": spec.architecture, "size": spec.size, "stem_stride": spec.stem_stride}
    else:
        architecture = spec.architecture
        model_args = timm_options(spec.architecture, spec.size, spec.model_args)
    preprocessing: dict[str, Any] = {"input_size": [3, spec.size, spec.size], "mean": spec.mean, "std": spec.std}
    preprocessing |= {"interpolation": "bicubic", "crop_pct": 1.0, "crop_mode": "squash", "num_classes": 0}
    config = {"architecture": architecture, "num_classes": 0, "model_args": model_args, "pretrained_cfg": preprocessing}
    weights = save({name: tensor.contiguous() for name, tensor in encoder.net.state_dict().items()})
    with written_together(folder) as staging:
        write_bytes(staging / "model.safetensors", weights)
        write_json(staging / "config.json", config)
