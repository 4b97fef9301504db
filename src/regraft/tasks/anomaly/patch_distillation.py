"""Dense distillation: each patch of a student learns to give the teacher's features for that place."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.networks.encoders.encoder import Encoder
from regraft.networks.patches import centred_patches
from regraft.networks.projector import Projector
from regraft.train.distillation import HIDDEN, Distillation
from regraft.train.objective import Group

_READOUT_GAIN = 10  # patches have a length of about 1, so the weights would take too many steps to grow


class PatchDistillation(Distillation):
    """One less the cosine between projected patches and their targets, which come as the second view.

    A third view is a map of scores, and adds the squared error of a linear function that reads it from the patches.
    """

    def __init__(
        self,
        encoder: Encoder,
        stages: Sequence[str],
        width: int,
        *,
        projector: str,
        is_pretrained: bool,
        has_maps: bool,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.stages = stages
        self.is_pretrained = is_pretrained
        channels = sum(encoder.shapes[stage][0] for stage in stages)
        # The widths differ, so there is always a last linear layer.
        self.projector = Projector(channels, HIDDEN, width, layout="mlp" if projector == "mlp" else "linear")
        self.readout = nn.Linear(channels, 1) if has_maps else None
        if self.readout:
            nn.init.zeros_(self.readout.weight)
        encoder.freeze_after(stages[-1])

    def groups(self) -> list[Group]:
        return super().groups() + ([Group(self.readout.parameters())] if self.readout else [])

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        images, targets, *scores = views
        maps = [F.normalize(each.float(), dim=1) for each in self.encoder.maps(images, self.stages)]
        patches = torch.cat([F.interpolate(each, targets.shape[1:3], mode="bilinear") for each in maps], dim=1)
        projected = self.projector(patches.permute(0, 2, 3, 1).flatten(0, 2)).float()
        loss = (1 - F.cosine_similarity(projected, targets.flatten(0, 2))).mean()
        if not self.readout:
            return loss
        return loss + F.mse_loss(
            self.readout(_READOUT_GAIN * centred_patches(patches)).float().flatten(), scores[0].flatten()
        )
