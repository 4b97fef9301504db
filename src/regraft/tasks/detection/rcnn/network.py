"""torchvision's Mask R-CNN or Faster R-CNN, on a feature pyramid over an encoder's stages."""

import math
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
from torchvision.ops.poolers import LevelMapper

from regraft.networks.encoders.encoder import Encoder
from regraft.tasks.detection.rcnn.design import DetectorDesign, stage_strides

_PADDED_TO = 32
_BOX_CELLS, _MASK_CELLS = 7, 14


class Pyramid(nn.Module):
    """A feature pyramid network over some of an encoder's stages."""

    def __init__(self, encoder: Encoder, stages: Sequence[str], width: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.stages = stages
        self.out_channels = width
        self.pyramid = FeaturePyramidNetwork([encoder.shapes[stage][0] for stage in stages], width, LastLevelMaxPool())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.pyramid(OrderedDict(zip(self.stages, self.encoder.maps(images, self.stages), strict=True)))


class _Padding(nn.Module):
    """Replaces torchvision's transform. It only pads, as images come resized and the encoder normalises them."""

    def forward(self, images: list[Tensor], targets: Any) -> tuple[ImageList, Any]:
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        height, width = (math.ceil(max(sides) / _PADDED_TO) * _PADDED_TO for sides in zip(*sizes, strict=True))
        padded = [F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1]), value=0.45) for image in images]
        batch = torch.stack(padded)
        return ImageList(batch if batch.is_mps else batch.contiguous(memory_format=torch.channels_last), sizes), targets

    def postprocess(self, detections: Any, *sizes: Any) -> Any:
        return detections


class _RoIPooling(MultiScaleRoIAlign):
    """RoI pooling whose scales follow from the strides.

    torchvision would infer them from its first batch's unpadded height, which fails on flat images, and keep them.
    """

    def __init__(self, stages: list[str], strides: Sequence[int], cells: int) -> None:
        super().__init__(stages, cells, sampling_ratio=2)
        self.scales = [1 / stride for stride in strides]
        self.map_levels = LevelMapper(k_min=int(math.log2(strides[0])), k_max=int(math.log2(strides[-1])))

    def forward(self, maps: dict[str, Tensor], boxes: list[Tensor], image_sizes: list[tuple[int, int]]) -> Tensor:
        if not boxes[0].is_mps:
            return super().forward(maps, boxes, image_sizes)
        # In several releases of torchvision, roi_align is so slow on Apple's GPUs that it hangs them.
        return super().forward(*tree_map(lambda each: each.cpu(), (maps, boxes)), image_sizes).to(boxes[0].device)


def build_detector(
    encoder: Encoder, design: DetectorDesign, classes: int, training_proposals: int | None = None
) -> nn.Module:
    """Return a detector whose class 0 is the background. At a width of 256, the heads are the standard ones.

    `training_proposals` is how many proposals of an image are kept in training. By default it is twice the design's.
    """
    width, stages = design.pyramid_width, list(design.stages)
    strides = stage_strides(encoder, stages)
    sizes = tuple(map(tuple, design.anchor_sizes))
    parts = {
        "rpn_anchor_generator": AnchorGenerator(sizes, (tuple(design.anchor_ratios),) * len(sizes)),
        "rpn_pre_nms_top_n_train": max(2 * design.proposals, training_proposals or 0),
        "rpn_post_nms_top_n_train": training_proposals or 2 * design.proposals,
        "rpn_pre_nms_top_n_test": design.proposals,
        "rpn_post_nms_top_n_test": design.proposals,
        "box_roi_pool": _RoIPooling(stages, strides, _BOX_CELLS),
        "box_head": faster_rcnn.TwoMLPHead(width * _BOX_CELLS**2, 4 * width),
        "box_predictor": faster_rcnn.FastRCNNPredictor(4 * width, classes + 1),
        "box_batch_size_per_image": design.regions,
        "box_detections_per_img": design.detections,
    }
    pyramid = Pyramid(encoder, stages, width)
    if design.head == "mask-rcnn":
        network = mask_rcnn.MaskRCNN(
            pyramid,
            mask_roi_pool=_RoIPooling(stages, strides, _MASK_CELLS),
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
    """Freeze the stages through `cut`, the unused layers after `last_stage`, and BatchNorm if asked."""
    encoder.freeze_through(last_stage)
    frozen = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    if batch_norm:
        frozen += [p for module in encoder.modules() if isinstance(module, nn.BatchNorm2d) for p in module.parameters()]
    encoder.freeze_through(cut)
    for parameter in frozen:
        parameter.requires_grad_(False)
