import pytest
import torch
from helpers import TINY
from torch import nn

import regraft
from regraft import RegraftError
from regraft.networks.head_table import HeadSpec, build_head
from regraft.networks.runtime.seeds import seeded
from regraft.nn import JoinedHead, Projector, TransformerHead


def parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("layout", "count"),
    [
        ("none", 0),
        ("linear", 4_196_352),
        ("fc-bn-fc", 8_394_752),
        ("fc-relu-fc", 8_390_656),
        ("bn-relu", 4_096),
        ("mlp", 8_394_752),
    ],
)
def test_projectors_have_the_papers_sizes(layout, count):
    assert parameters(Projector(2048, 2048, 2048, layout=layout)) == count


def test_stacked_projectors():
    projector = Projector(8, 16, 4, activation="leaky-relu", count=2)
    assert [type(layer) for layer in projector] == [nn.Linear, nn.BatchNorm1d, nn.LeakyReLU, nn.Linear] * 2
    assert projector(torch.randn(3, 8)).shape == (3, projector.out_features) == (3, 4)
    assert projector[:2](torch.randn(3, 8)).shape == (3, 16)


@pytest.mark.parametrize(
    ("name", "channels", "side", "image_size", "count"),
    [
        ("vit-24/22", 3, 96, 96, 32_753_418),
        ("vit-24/1", 128, 12, 96, 32_075_530),
        ("vit-24/1", 512, 12, 96, 32_272_138),
        ("cvt-2/4", 3, 32, 32, 214_539),
        ("cct-2/3x1", 3, 32, 32, 236_299),
        ("cvt-7/4", 3, 32, 32, 3_716_619),
        ("cct-6/3x1", 3, 32, 32, 3_233_803),
        ("cct-7/3x1", 3, 32, 32, 3_760_139),
        ("cct-2/3x1", 256, 6, 96, 496_139),
        ("cct-2/3x1", 1024, 6, 96, 1_380_875),
        ("cvt-2/4", 256, 6, 96, 798_219),
        ("cvt-2/4", 1024, 6, 96, 2_371_083),
        ("cvt-7/4", 256, 6, 96, 4_883_979),
        ("cvt-7/4", 1024, 6, 96, 8_029_707),
    ],
)
def test_transformers_have_the_papers_sizes(name, channels, side, image_size, count):
    with torch.device("meta"):
        assert parameters(TransformerHead(name, channels, side, 10, image_size)) == count


def test_slim_transformers_have_hand_counted_sizes():
    # Tokenizer, positions and class token; a block of two norms, qkv and an MLP; and the classifier.
    vit = (4 * 32 + 1) * 128 + 601 * 128 + (4 * 128 + 129 * 384 + 2 * 129 * 128) + (129 * 256 + 257 * 10)
    assert parameters(TransformerHead("vit-1/2-slim", 32, 8, 10)) == vit
    # Its block has no bias in qkv but a projection, and the sequence pool has a norm and a score.
    cct = 9 * 32 * 64 + 16 * 64 + (4 * 64 + 64 * 192 + 3 * 65 * 64) + (2 * 64 + 65) + 65 * 10
    assert parameters(TransformerHead("cct-1/3x1-slim", 32, 8, 10)) == cct


@pytest.mark.parametrize("name", ["vit-1/1", "vit-1/7", "vit-1/40", "cvt-1/1", "cvt-1/29", "cct-1/7x2", "cct-1/2x1"])
def test_any_patch_fits_any_map(name):
    assert TransformerHead(name, 4, 26, 3)(torch.randn(2, 4, 26, 26)).shape == (2, 3)


@pytest.mark.parametrize("ending", ["", "-slim"])
def test_a_patch_larger_than_its_map_is_refused_with_one_that_fits(photos, ending):
    settings = TINY | {"cut": "layer4", "epochs": 1}
    with pytest.raises(RegraftError, match=rf"only 2 x 2\. Use --head cvt-1/2{ending},"):
        regraft.fit(photos / "train", head=f"cvt-1/3{ending}", **settings)
    assert regraft.fit(photos / "train", head=f"cvt-1/2{ending}", **settings).head == f"cvt-1/2{ending}"


def test_a_patch_that_does_not_divide_the_map_drops_the_remainder():
    head, maps = TransformerHead("vit-1/4", 2, 6, 3).eval(), torch.randn(1, 2, 6, 6)
    before = head(maps)
    maps[..., 4:, :] = maps[..., 4:] = 9
    assert torch.equal(head(maps), before)


@pytest.mark.parametrize("name", ["vit", "vit-0/1", "cct-2/3", "cvt-2/3x1"])
def test_malformed_head_names(name):
    with pytest.raises(RegraftError, match="as in vit-4/2"):
        TransformerHead(name, 3, 8, 2)


@pytest.mark.parametrize(("given", "varies"), [({}, True), ({"drop_path": 0.0}, False)])
def test_a_head_is_random_in_training_only_with_stochastic_depth(given, varies):
    head, maps = build_head(HeadSpec("cvt-2/2", [(3, 4, 4)], 2, 32, **given)), torch.randn(64, 3, 4, 4)
    assert torch.equal(head(maps), head(maps)) != varies


@pytest.mark.parametrize(
    ("name", "tokens", "kept"), [("vit-1/2", 37, 10), ("cvt-1/2", 36, 9), ("cct-1/3x1", 36, 9), ("cct-1/1x2", 9, 2)]
)
def test_training_reads_a_share_of_each_images_tokens_and_inference_reads_all(name, tokens, kept):
    head, maps, read = TransformerHead(name, 3, 12, 2, drop_tokens=0.75), torch.randn(1, 3, 12, 12), []
    head.blocks.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    head.eval()(maps)
    head.train()(maps.expand(16, -1, -1, -1))
    (every,), some = read
    assert (len(every), some.shape[1]) == (tokens, kept)
    distances, indices = (some[:, :, None] - every).norm(dim=-1).min(dim=-1)
    assert distances.max() < 1e-4  # each has its own position added
    assert all(len(row.unique()) == kept for row in indices)
    assert len(indices.unique(dim=0)) > 1
    assert name != "vit-1/2" or not indices[:, 0].any()  # the class token stays first


@pytest.mark.parametrize(("name", "side"), [("cct-1/3x1", 8), ("cct-1/3x1", 7), ("cct-1/2x1", 8), ("cct-1/7x1", 2)])
def test_making_only_the_kept_tokens_gives_the_gradients_of_making_all(name, side):
    head = TransformerHead(name, 3, side, 2, drop_tokens=0.75).double()
    assert head.makes_only_kept_tokens
    maps, gradients = torch.randn(32, 3, side, side, dtype=torch.float64), []
    for only_kept in (True, False):
        head.makes_only_kept_tokens = only_kept
        with seeded(0):
            gradients.append(torch.autograd.grad(head(maps).square().sum(), list(head.parameters())))
    torch.testing.assert_close(*gradients)


def test_joined_embeddings_mix_the_stages_cosines():
    head, features = JoinedHead([3, 5], 2), [torch.randn(4, 3), torch.randn(4, 5)]
    head.shares.copy_(torch.tensor([0.25, 0.75]))
    first, second = (torch.cosine_similarity(each[:, None], each, dim=2) for each in features)
    torch.testing.assert_close(head.embed(features) @ head.embed(features).T, 0.25 * first + 0.75 * second)
