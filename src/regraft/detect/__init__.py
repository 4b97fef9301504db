"""Detection and segmentation: torchvision's R-CNNs on an encoder's stages. It needs the extra `detect`."""

from regraft.base.extras import require_extra

require_extra("detect")
