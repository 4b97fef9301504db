"""The projector: layers between encoder and loss that take on the pretraining task, and are then thrown away."""

from typing import Any

from torch import nn

from regraft.core.errors import look_up

LAYOUTS = {
    "mlp": ("fc", "bn", "relu", "fc"),
    "none": (),
    "linear": ("fc",),
    "fc-bn-fc": ("fc", "bn", "fc"),
    "fc-relu-fc": ("fc", "relu", "fc"),
    "bn-relu": ("bn", "relu"),
}
_ACTIVATIONS = {"relu": nn.ReLU, "leaky-relu": nn.LeakyReLU}


class Projector(nn.Sequential):
    """By default `Linear(in_features, hidden)`, `BatchNorm`, `ReLU`, `Linear(hidden, out)`.

    `layout` is one of `mlp`, `none`, `linear`, `fc-bn-fc`, `fc-relu-fc` and `bn-relu`; `count` stacks several.

    >>> Projector(512).out_features, Projector(512, layout="bn-relu").out_features
    (256, 512)
    """

    def __init__(
        self,
        in_features: int,
        hidden: int = 4096,
        out: int = 256,
        *,
        layout: str = "mlp",
        activation: str = "relu",
        count: int = 1,
    ) -> None:
        super().__init__()
        kinds = look_up("projector", layout, LAYOUTS)
        width = in_features
        for _ in range(count):
            for index, kind in enumerate(kinds):
                if kind == "fc":
                    next_width = out if index == len(kinds) - 1 else hidden
                    self.append(nn.Linear(width, next_width, bias=index == 0))
                    width = next_width
                elif kind == "bn":
                    self.append(nn.BatchNorm1d(width))
                else:
                    self.append(look_up("activation", activation, _ACTIVATIONS)())
        self.out_features = width

    def __getitem__(self, index: int | slice) -> Any:
        layers = list(self)  # a slice would otherwise be made by calling this class with its layers
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]
