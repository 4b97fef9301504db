"""torchvision's Mask R-CNN or Faster R-CNN, on a feature pyramid over an encoder's stages."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from regraft.networks.detector_design import DetectorDesign
from regraft.networks.encoder import Encoder

_PADDED_TO = 32
_BOX_CELLS, _MASK_CELLS = 7, 14


class Pyramid(nn.Module):
    def __init__(self, encoder: Encoder, stages: Sequence[str], width: int) -> None:
        super().__init__()
        self.encoder, self.stages, self.out_channels = encoder, stages, width
        self.pyramid = FeaturePyramidNetwork([encoder.shapes[stage][0] for stage in stages], width, LastLevelMaxPool())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.pyramid(OrderedDict(zip(self.stages, self.encoder.maps(images, self.stages), strict=True)))


class _Padding(nn.Module):
    """In the place of torchvision's transform: images come resized, and the encoder normalises them."""

    def forward(self, images: list[Tensor], targets: Any) -> tuple[ImageList, Any]:
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        height, width = (-(-max(sides) // _PADDED_TO) * _PADDED_TO for sides in zip(*sizes, strict=True))
        padded = [F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1]), value=0.45) for image in images]
        return ImageList(torch.stack(padded).contiguous(memory_format=torch.channels_last), sizes), targets

    def postprocess(self, detections: Any, *sizes: Any) -> Any:
        return detections


def build_detector(encoder: Encoder, design: DetectorDesign, classes: int) -> nn.Module:
    """Class 0 is the background. At a width of 256, the heads are the standard ones."""
    width, stages = design.pyramid_width, list(design.stages)
    sizes = tuple(map(tuple, design.anchor_sizes))
    parts = {
        "rpn_anchor_generator": AnchorGenerator(sizes, (tuple(design.anchor_ratios),) * len(sizes)),
        "rpn_pre_nms_top_n_train": 2 * design.proposals,
        "rpn_post_nms_top_n_train": 2 * design.proposals,
        "rpn_pre_nms_top_n_test": design.proposals,
        "rpn_post_nms_top_n_test": design.proposals,
        "box_roi_pool": MultiScaleRoIAlign(stages, _BOX_CELLS, 2),
        "box_head": faster_rcnn.TwoMLPHead(width * _BOX_CELLS**2, 4 * width),
        "box_predictor": faster_rcnn.FastRCNNPredictor(4 * width, classes + 1),
        "box_batch_size_per_image": design.regions,
        "box_detections_per_img": design.detections,
    }
    pyramid = Pyramid(encoder, stages, width)
    if design.head == "mask-rcnn":
        network = mask_rcnn.MaskRCNN(
            pyramid,
            mask_roi_pool=MultiScaleRoIAlign(stages, _MASK_CELLS, 2),
            mask_head=mask_rcnn.MaskRCNNHeads(width, (width,) * 4, 1),
            mask_predictor=mask_rcnn.MaskRCNNPredictor(width, width, classes + 1),
            **parts,
        )
    else:
        network = faster_rcnn.FasterRCNN(pyramid, **parts)
    network.transform = _Padding()
    # Anchors and boxes take their number format from these outputs, and bfloat16 cannot tell pixel 300 from 301.
    heads = network.roi_heads
    for part in filter(None, (pyramid, network.rpn.head, heads.box_predictor, heads.mask_predictor)):
        part.register_forward_hook(_in_float32)
    return network


def _in_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return tree_map(Tensor.float, outputs)


def freeze(encoder: Encoder, cut: str, last_stage: str, batch_norm: bool) -> None:
    """Fix the stages through `cut`, whatever lies above the pyramid's last, and BatchNorm if asked."""
    encoder.freeze_through(last_stage)
    fixed = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    if batch_norm:
        fixed += [p for module in encoder.modules() if isinstance(module, nn.BatchNorm2d) for p in module.parameters()]
    encoder.freeze_through(cut)
    for parameter in fixed:
        parameter.requires_grad_(False)
