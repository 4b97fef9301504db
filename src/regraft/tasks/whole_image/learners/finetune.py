"""`--head finetune`: freeze the stages up to the cut, and train those above it together with a linear head."""

from regraft.features.branch import Branch
from regraft.networks.encoders.encoder import PIXELS, POOLED
from regraft.tasks.whole_image.learners.context import FitContext, FitResult
from regraft.tasks.whole_image.learners.trained import HeadTraining

DEFAULTS = {
    "optimiser": "adamw",
    "lr": 1e-3,
    "weight_decay": 0.05,
    "epochs": 20,
    "warmup_epochs": 2,
    "batch_size": 16,
    "augment": "gentle-crop",
}
_TRANSFORMER_LR_FACTOR = 0.02  # pretrained blocks fall apart at a rate that suits the head and convolutions


def fit_finetuned(context: FitContext) -> FitResult:
    training, encoder, settings = HeadTraining(context), context.encoder, context.settings
    if settings.scratch and settings.cut is None:
        cut = PIXELS  # random stages are not worth freezing
    else:
        spatial_stages = [stage for stage in encoder.stages if stage != POOLED]
        cut = training.cut(spatial_stages[:-1] or [POOLED])  # the last one is left to train
    encoder.freeze_through(cut)
    branch = Branch(encoder, [POOLED])
    head = training.new_head(branch)
    is_pretrained_transformer = encoder.is_transformer and not settings.scratch
    objective = training.objective(branch, head, _TRANSFORMER_LR_FACTOR if is_pretrained_transformer else 1.0)
    return training.train(branch, head, objective, training.live_views(), cut)
