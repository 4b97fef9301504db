"""Networks by name: timm's, and a few of regraft's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
from timm.models.resnet import BasicBlock, ResNet
from torch import nn

from regraft.base.errors import RegraftError

MOCO_V3_SMALL = "vit_small_patch16_mocov3"


def _narrow_resnet(blocks: int, size: int) -> nn.Module:
    """Half a ResNet's width, so about a quarter of its work."""
    block: Any = BasicBlock  # timm's annotation asks for an instance
    net: Any = ResNet(block, (blocks,) * 4, channels=(32, 64, 128, 256), num_classes=0, zero_init_last=False)
    net.conv1, net.bn1 = nn.Conv2d(3, 32, 7, 2, 3, bias=False), nn.BatchNorm2d(32)
    net.layer1[0] = BasicBlock(32, 32)
    net.init_weights(zero_init_last=False)
    return net


def _moco_v3_small(size: int) -> nn.Module:
    """The shapes of timm's small ViT, but twice its heads."""
    return timm.create_model("vit_small_patch16_224", num_classes=0, img_size=size, num_heads=12)


OWN: dict[str, Callable[[int], nn.Module]] = {
    "resnet10-narrow": partial(_narrow_resnet, 1),
    "resnet18-narrow": partial(_narrow_resnet, 2),
    MOCO_V3_SMALL: _moco_v3_small,
}


def is_architecture(name: str) -> bool:
    return name in OWN or name in timm.list_models()


def timm_options(name: str, size: int) -> dict[str, Any]:
    """Transformers are built for one size of image."""
    config = timm.models.get_pretrained_cfg(name.partition(".")[0])
    return {"num_classes": 0, **({"img_size": size} if config and config.fixed_input_size else {})}


def build_network(architecture: str, size: int, stem_stride: int = 4) -> nn.Module:
    """A network with random weights and no classifier."""
    if not is_architecture(architecture):  # timm would also take names that point at other people's files
        raise RegraftError(f"timm {timm.__version__} has no architecture '{architecture}'. Upgrade timm.")
    if architecture in OWN:
        net = OWN[architecture](size)
    else:
        net = timm.create_model(architecture, **timm_options(architecture, size))
        if isinstance(net, ResNet):  # timm silences each block at first; both papers start from He's weights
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
    """How timm loads an exported encoder whose architecture or stem it lacks."""
    net: Any = build_network(network, size, stem_stride)
    config = (options.get("pretrained_cfg") or {}) | (options.get("pretrained_cfg_overlay") or {})
    net.pretrained_cfg = net.default_cfg = config
    if pretrained:
        timm.models.load_pretrained(net, config, num_classes=0)
    return net


def has_plain_stem(net: nn.Module) -> bool:
    return isinstance(net, ResNet) and isinstance(net.conv1, nn.Conv2d)
