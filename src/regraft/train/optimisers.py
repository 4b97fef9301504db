"""SGD, Adam, AdamW and LARS over an objective's groups of parameters."""

from collections.abc import Iterable
from typing import Any

import torch

from regraft.core.settings import TrainSettings
from regraft.train.objective import Group


def build_optimiser(groups: Iterable[Group], settings: TrainSettings, fused: bool = False) -> torch.optim.Optimizer:
    """Return the optimiser. Each group is split in two, as biases and norms usually get no weight decay."""
    parameter_groups: list[dict[str, Any]] = []
    for group in groups:
        trained = [parameter for parameter in group.parameters if parameter.requires_grad]
        decay = settings.weight_decay if group.weight_decay is None else group.weight_decay
        for are_weights in (True, False):
            chosen = [parameter for parameter in trained if (parameter.ndim > 1) == are_weights]
            if chosen:
                own_decay = decay if are_weights or settings.decay_norms_and_biases else 0.0
                parameter_groups.append(
                    {"params": chosen, "lr_factor": group.lr_factor, "weight_decay": own_decay, "adapt": are_weights}
                )
    if settings.optimiser == "lars":
        return LARS(parameter_groups, settings.lr, settings.momentum)
    if settings.optimiser == "sgd":
        nesterov = settings.nesterov and settings.momentum > 0
        return torch.optim.SGD(parameter_groups, settings.lr, settings.momentum, nesterov=nesterov, fused=fused)
    adam = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.Adam
    return adam(parameter_groups, settings.lr, fused=fused)


class LARS(torch.optim.Optimizer):
    """SGD whose step for each weight tensor is scaled to a fixed share of that tensor's norm."""

    def __init__(self, parameter_groups: list[dict[str, Any]], lr: float, momentum: float, trust: float = 1e-3) -> None:
        super().__init__(
            parameter_groups, {"lr": lr, "momentum": momentum, "trust": trust, "weight_decay": 0.0, "adapt": True}
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            updates = torch._foreach_add([weight.grad for weight in weights], weights, alpha=group["weight_decay"])
            if group["adapt"]:
                weight_norms = torch.stack(torch._foreach_norm(weights))
                gradient_norms = torch.stack(torch._foreach_norm([weight.grad for weight in weights]))
                ratios = group["trust"] * weight_norms / (gradient_norms + group["weight_decay"] * weight_norms)
                torch._foreach_mul_(updates, torch.where(weight_norms * gradient_norms > 0, ratios, 1.0).unbind())
            for weight in weights:
                if "velocity" not in self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates)
            torch._foreach_add_(weights, velocities, alpha=-group["lr"])
