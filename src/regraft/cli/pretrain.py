"""The `pretrain` command."""

from typing import Annotated, Any

from typer import Option

import regraft
from regraft.cli import options
from regraft.cli.output import show, show_json


def pretrain(
    data: options.Data,
    objective: Annotated[
        str | None,
        Option(metavar="NAME", help="What to learn: softmax, cosine or supcon with labels; moco or byol without."),
    ] = None,
    projector: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Layers used only in training: mlp, none, linear, fc-bn-fc, fc-relu-fc or bn-relu."
        ),
    ] = None,
    labels: options.Labels = None,
    encoder: options.Encoder = None,
    scratch: options.Scratch = False,
    size: options.Size = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    out: options.Out = "encoder",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Train an encoder, the network that `fit --encoder` builds a model on, on your own images.

    Most people need only `fit`. Pretraining takes thousands of images and a long time. With no flags, it trains
    ImageNet's ResNet-18 on your labels for 100 epochs, with the softmax objective and the MLP projector.
    """
    from regraft.core.settings import PretrainSettings
    from regraft.pipeline import preflight

    settings: dict[str, Any] = {"objective": objective, "projector": projector, "encoder": encoder, "size": size}
    settings |= {"scratch": scratch or None, "epochs": epochs, "batch_size": batch_size, "seed": seed, "device": device}
    preflight.check_settings("pretrain", PretrainSettings, recipe, settings)
    preflight.check_out(out, resume, overwrite)
    preflight.check_inputs(data, labels, device=device)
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
