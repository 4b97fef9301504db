"""The `pretrain` command."""

from typing import Any

import regraft
from regraft.cli import options
from regraft.cli.output import show, show_json
from regraft.core.settings import PretrainSettings


@options.with_flags(PretrainSettings)
def pretrain(
    data: options.Data,
    labels: options.Labels = None,
    recipe: options.Recipe = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    out: options.Out = "encoder",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Train an encoder, the network that `fit --encoder` builds a model on, on your own images.

    Most people need only `fit`. Pretraining takes thousands of images and a long time. With no flags, it trains
    ImageNet's ResNet-18 on your labels for 100 epochs, with the softmax objective and the MLP projector.
    """
    from regraft.pipeline import preflight

    preflight.check_settings("pretrain", PretrainSettings, recipe, settings)
    preflight.check_out(out, resume, overwrite)
    preflight.check_inputs(data, labels, device=settings["device"])
    folder = regraft.pretrain(
        data,
        labels,
        out=out,
        image_column=image_column,
        label_column=label_column,
        recipe=recipe,
        resume=resume,
        overwrite=overwrite,
        **settings,
    )
    if json:
        show_json({"encoder": str(folder), "report": str(folder / "report.html")})
    else:
        show(f"Encoder: {folder}\nReport: {folder / 'report.html'}")
