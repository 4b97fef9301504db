"""Networks by name: timm's, and a few of regraft's own."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import timm
from timm.models.resnet import BasicBlock, ResNet
from torch import nn

from regraft.core.errors import RegraftError, some

MOCO_V3_SMALL = "vit_small_patch16_mocov3"
# Keywords that make timm read files, or change the process or the kind of network. A config must not pass them.
_REFUSED_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir", "features_only", "scriptable", "exportable", "no_jit")


def _narrow_resnet(blocks: int, width: int, size: int) -> nn.Module:
    """Return a ResNet whose first stage has `width` channels, where the usual one has 64."""
    block: Any = BasicBlock  # timm's annotation asks for an instance
    channels = (width, 2 * width, 4 * width, 8 * width)
    net: Any = ResNet(block, (blocks,) * 4, channels=channels, num_classes=0, zero_init_last=False)
    net.conv1, net.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
    net.layer1[0] = BasicBlock(width, width)
    net.init_weights(zero_init_last=False)
    return net


def _moco_v3_small(size: int) -> nn.Module:
    """Return MoCo v3's ViT-S, which is timm's with twice the attention heads."""
    return timm.create_model("vit_small_patch16_224", num_classes=0, img_size=size, num_heads=12)


OWN: dict[str, Callable[[int], nn.Module]] = {
    "resnet10-narrow": partial(_narrow_resnet, 1, 32),
    "resnet18-narrow": partial(_narrow_resnet, 2, 32),
    "resnet10-slim": partial(_narrow_resnet, 1, 16),
    "resnet18-slim": partial(_narrow_resnet, 2, 16),
    MOCO_V3_SMALL: _moco_v3_small,
}


def is_architecture(name: str) -> bool:
    return name in OWN or name in timm.list_models()


def timm_options(name: str, size: int, model_args: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the keywords for `timm.create_model`: a hub model's own, no classifier, and the image size if needed."""
    options = {**(model_args or {}), "num_classes": 0}
    refused = [keyword for keyword in options if keyword.startswith(_REFUSED_ARGUMENTS)]
    if refused:
        raise RegraftError(
            f"The model_args of {name} set {some(refused)}, which regraft refuses. Choose another encoder."
        )
    if options.get("in_chans", 3) != 3:
        raise RegraftError(f"This {name} does not take images of three colours. Choose another encoder.")
    config = timm.models.get_pretrained_cfg(name.partition(".")[0])
    if "img_size" in options or (config and config.fixed_input_size):
        options["img_size"] = size
    return options


def build_network(
    architecture: str, size: int, stem_stride: int = 4, model_args: Mapping[str, Any] | None = None
) -> nn.Module:
    """Return a network with random weights and no classifier."""
    if not is_architecture(architecture):  # timm would also take names that point at other people's files
        raise RegraftError(f"timm {timm.__version__} has no architecture '{architecture}'. Upgrade timm.")
    if architecture in OWN:
        net = OWN[architecture](size)
    else:
        try:
            net = timm.create_model(architecture, **timm_options(architecture, size, model_args))
        except TypeError as error:
            raise RegraftError(
                f"timm {timm.__version__} cannot build this {architecture} ({error}). Upgrade timm."
            ) from None
        if isinstance(net, ResNet):  # timm zeroes each block's last BatchNorm, which the papers do not
            for module in net.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.reset_parameters()
    if stem_stride != 4:
        if not has_plain_stem(net):
            raise RegraftError(f"{architecture} has no ResNet stem to change. Leave stem_stride out.")
        net.conv1 = nn.Conv2d(3, net.get_parameter("conv1.weight").shape[0], 3, stem_stride, 1, bias=False)
        nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
        net.maxpool = nn.Identity()
    return net


@timm.models.register_model
def regraft_network(
    pretrained: bool = False, *, network: str = "resnet10-narrow", size: int = 224, stem_stride: int = 4, **options: Any
) -> nn.Module:
    """Build an exported encoder whose architecture or stem timm lacks. timm calls this to load it."""
    net: Any = build_network(network, size, stem_stride)
    config = (options.get("pretrained_cfg") or {}) | (options.get("pretrained_cfg_overlay") or {})
    net.pretrained_cfg = net.default_cfg = config
    if pretrained:
        timm.models.load_pretrained(net, config, num_classes=0)
    return net


def has_plain_stem(net: nn.Module) -> bool:
    return isinstance(net, ResNet) and isinstance(net.conv1, nn.Conv2d)
