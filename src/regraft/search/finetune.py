"""`finetune`: freeze the stages up to the cut, and train those above it with a linear head."""

from regraft.models.classifier import Branch
from regraft.networks.encoder import PIXELS, POOLED
from regraft.search.stages import spatial_stages
from regraft.search.task import Candidate, Graft, Task
from regraft.search.trained import Training

_TRANSFORMER_LR_FACTOR = 0.02  # pretrained blocks fall apart at a rate that suits the head and convolutions


def _fit(task: Task) -> Graft:
    training, encoder, settings = Training(task), task.encoder, task.settings
    from_nothing = settings.scratch and settings.cut is None
    cut = PIXELS if from_nothing else training.cut(spatial_stages(encoder)[:-1] or [POOLED])
    encoder.freeze_through(cut)
    branch = Branch(encoder, [POOLED])
    head = training.new_head(branch)
    is_fragile = "block1" in encoder.taps and not settings.scratch
    objective = training.objective(branch, head, _TRANSFORMER_LR_FACTOR if is_fragile else 1.0)
    return training.graft(branch, head, objective, training.live_views(), cut)


FINETUNE = Candidate(
    _fit,
    {
        "optimiser": "adamw",
        "lr": 1e-3,
        "weight_decay": 0.05,
        "epochs": 20,
        "warmup_epochs": 2,
        "batch_size": 16,
        "augment": "gentle-crop",
    },
)
