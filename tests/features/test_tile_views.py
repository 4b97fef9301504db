import numpy as np
import pytest
import torch
from helpers import TINY
from PIL import Image

from regraft.core.settings import EncoderSettings
from regraft.data.sources import open_images
from regraft.data.store import build_store
from regraft.features.branch import Branch
from regraft.features.tile_views import Placement, encoded_views
from regraft.features.tiled import TiledBranch
from regraft.features.tiling import Tiling
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.inference import Inference


@pytest.mark.parametrize("size", [(200, 120), (50, 30)])
@pytest.mark.parametrize("turn", range(8))
def test_a_tile_shows_its_point_in_the_same_place_in_pixels_masks_and_coordinates(turn, size):
    mask, point = np.zeros((60, 100), np.uint8), np.array([0.72, 0.2])
    mask[10:14, 70:74] = 1
    placement = Placement.drawn(np.random.default_rng(turn), 0, size, 64, point, turn=turn, relit=True)
    labels, pixels = placement.mask(mask, outside=9), placement.pixels(Image.fromarray(255 * mask).convert("RGB"))
    x, y = placement.points(point)
    assert labels[min(63, int(y)), min(63, int(x))] == 1
    assert np.abs(np.argwhere(labels == 1) + 0.5 - (y, x)).max() <= 0.02 * size[0]
    assert np.array_equal(pixels[labels != 9, 0] > 100, labels[labels != 9] == 1)
    assert (labels != 9).sum() == min(64, size[0]) * min(64, size[1])


def test_a_plain_view_has_the_features_that_predicting_gives():
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    branch = TiledBranch(
        Branch(open_encoder(EncoderSettings(**TINY)), ["layer2"], "map"), Tiling.planned(32, 1.0, stride=4)
    )
    placements = [Placement(row=row, size=(32, 32), corner=(0, 0), side=32) for row in range(2)]
    views = encoded_views(build_store(open_images(images), 8), placements, branch, Inference.on("cpu", "float32"))
    with torch.no_grad():
        expected = branch.eval().tiling.mapped(branch.of_tiles, torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    assert np.array_equal(views.pixels, images)
    np.testing.assert_allclose(views.patches, expected.permute(0, 2, 3, 1), atol=1e-3)
