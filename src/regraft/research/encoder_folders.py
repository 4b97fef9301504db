"""The folder that `pretrain` writes: its encoder, its snapshots, and the record of how it was trained."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from regraft.core.model_config import read_config
from regraft.core.run_folder import SNAPSHOTS
from regraft.core.settings import PretrainSettings
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.model_files import CONFIG, damage_named, read_weights, write_folder
from regraft.networks.runtime.seeds import seeded
from regraft.research.objectives.pretraining import Pretraining
from regraft.research.objectives.softmax import Softmax
from regraft.research.objectives.table import OBJECTIVES


def save_encoder(
    folder: Path, objective: Pretraining, settings: PretrainSettings, classes: tuple[str, ...], epoch: int
) -> None:
    """Write an encoder's folder. A classifier and its projector are kept too, as semantic overlap needs them."""
    kept = ("encoder.", "projector.", "classifier.") if isinstance(objective, Softmax) else ("encoder.",)
    config = {
        "encoder": asdict(objective.encoder.spec),
        "pretraining": {"epoch": epoch, "classes": classes, "settings": asdict(settings)},
    }
    write_folder(folder, "encoder", config, {k: v for k, v in objective.state_dict().items() if k.startswith(kept)})


def snapshot_folder(run: Path, epoch: int) -> Path:
    return run / SNAPSHOTS / f"epoch-{epoch:04d}"


def snapshots_of(name: str) -> list[Path]:
    """Return the folders of the encoders that a run saved while it trained, oldest first."""
    configs = Path(name).expanduser().glob(f"{SNAPSHOTS}/epoch-*/{CONFIG}") if os.path.isdir(name) else ()
    return sorted((config.parent for config in configs), key=lambda folder: (len(folder.name), folder.name))


def newest_encoder(name: str) -> str:
    """Return the name itself, or for a run that has not finished, its last snapshot."""
    snapshots = snapshots_of(name)
    return str(snapshots[-1]) if snapshots and not (Path(name).expanduser() / CONFIG).exists() else name


def pretraining_of(name: str) -> dict[str, Any] | None:
    """Return the record of how an encoder was pretrained, or None if regraft did not pretrain it."""
    folder = Path(name).expanduser()
    return read_config(folder).get("pretraining") if os.path.isfile(folder / CONFIG) else None


def pretraining_classifier(name: str, encoder: Encoder) -> Softmax | None:
    """Return the projector and classifier that an encoder was pretrained with, if it had any."""
    record = pretraining_of(name)
    if record is None:
        return None
    folder = Path(name).expanduser()
    with damage_named(folder):
        settings = PretrainSettings.from_layers(record["settings"])
        kind = OBJECTIVES[settings.objective]
        if not issubclass(kind, Softmax):
            return None
        with seeded(0):  # its first weights must not draw on the caller's generator
            objective = kind(encoder, settings, len(record["classes"]), 0)
        objective.projector.load_state_dict(read_weights(folder, "projector."))
        objective.classifier.load_state_dict(read_weights(folder, "classifier."))
    return objective.eval()
