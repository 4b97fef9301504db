"""Each step of both kernels against torchvision, and the draws against the distributions that they should follow."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional as reference

from regraft import RegraftError
from regraft.networks.augment import batched, kernel
from regraft.networks.augment.draws import draw
from regraft.networks.augment.presets import PLAIN, PRESETS, View, preset_named

SIDE = 48
PIXELS = np.random.default_rng(0).integers(0, 256, (16, SIDE, SIDE, 3), np.uint8)
PIXELS[:, :4] = PIXELS[:, :4, :, :1]  # greys have no hue
IMAGE = torch.from_numpy(PIXELS[0]).permute(2, 0, 1) / 255


def by_numba(pixels, draws, size):
    return torch.from_numpy(kernel.render(pixels, draws, size)).permute(0, 3, 1, 2)


def by_tensors(pixels, draws, size, device="cpu"):
    return batched.render(torch.from_numpy(pixels).to(device), draws, size).cpu()


def draws_of(view, count, aspect=1.0, side=SIDE, size=SIDE, key=(0,)):
    return draw(view, np.arange(count, dtype=np.uint64), np.full(count, aspect, np.float32), side, size, key)


@pytest.fixture(params=[by_numba, by_tensors])
def rendered(request):
    def render(size=SIDE, pixels=PIXELS[:1], **values):
        draws = draws_of(PLAIN, 1)
        for name, value in values.items():
            draws[name] = value
        return request.param(pixels, draws, size)[0]

    return render


def assert_close(actual, expected, atol=2e-5):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def differing(first, second):
    return ((first - second).abs() > 1e-3).float().mean()


@pytest.mark.parametrize("box", [(0, 0, 48, 48), (3, 7, 40, 21), (20, 30, 9, 18), (47, 47, 1, 1)])
@pytest.mark.parametrize("size", [12, 32, 70])
def test_resized_crop(rendered, box, size):
    assert_close(rendered(size, box=box), reference.resized_crop(IMAGE, *box, [size, size], antialias=True))


@pytest.mark.parametrize(("top", "left"), [(-4, 3), (4, -4)])
def test_padded_crop_and_flip(rendered, top, left):
    expected = reference.crop(reference.pad(IMAGE, 4), top + 4, left + 4, SIDE, SIDE)
    assert_close(rendered(box=(top, left, SIDE, SIDE), flip=1), reference.hflip(expected))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
@pytest.mark.parametrize(
    "amounts", [(1.4, 1, 1, 0), (1, 0.5, 1, 0), (1, 1, 1.7, 0), (1, 1, 1, 0.4), (1, 1, 1, -0.1), (0.7, 1.3, 0.4, 0.2)]
)
def test_colour_jitter(rendered, order, amounts):
    steps = [reference.adjust_brightness, reference.adjust_contrast, reference.adjust_saturation, reference.adjust_hue]
    expected = IMAGE
    for step in order:
        expected = steps[step](expected, amounts[step])
    assert_close(rendered(jitter=1, order=order, amounts=amounts), expected)


def test_grey_solarise_and_cutout(rendered):
    assert_close(rendered(grey=1), reference.rgb_to_grayscale(IMAGE, 3))
    assert_close(rendered(solarise=1), reference.solarize(IMAGE, 0.5))
    assert_close(rendered(hole=(-3, 10, 8, 8)), reference.erase(IMAGE, 0, 10, 5, 8, torch.tensor(0.0)))


@pytest.mark.parametrize("sigma", [0.1, 0.7, 2.0])
@pytest.mark.parametrize(("size", "width"), [(32, 3), (96, 9), (224, 23)])
def test_blur(rendered, sigma, size, width):
    assert_close(rendered(size, sigma=sigma), reference.gaussian_blur(rendered(size), width, sigma), atol=1e-4)


@pytest.mark.parametrize("step", ["turn_source", "turn_crop", "turn_view"])
@pytest.mark.parametrize("degrees", [-15, 7])
def test_rotation(rendered, step, degrees):
    assert differing(rendered(**{step: np.radians(degrees)}), reference.rotate(IMAGE, degrees)) < 0.002


def test_a_wide_frame_turns_in_its_true_shape(rendered):
    expected = reference.rotate(IMAGE.repeat_interleave(3, dim=2), 15)[:, :, 1::3]
    assert differing(rendered(turn_source=np.radians(15), aspect=3), expected) < 0.002


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PRESETS)
def test_both_kernels_agree_on_every_preset(name, device):
    for number in range(2):
        draws = draws_of(PRESETS[name].view(number), len(PIXELS), aspect=1.5, size=32, key=(number,))
        views = by_numba(PIXELS, draws, 32)
        assert differing(views, by_tensors(PIXELS, draws, 32, device)) < 0.002
        assert -1e-6 <= views.min() <= views.max() <= 1 + 1e-6


@pytest.mark.parametrize("aspect", [1, 1.5, 0.1])
def test_crops_follow_torchvisions_distribution(aspect):
    frame = torch.empty(1, 2000, int(2000 * aspect))
    theirs = np.array([transforms.RandomResizedCrop.get_params(frame, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    ours = draws_of(View(crop="random"), 1500, aspect, side=2000)["box"] * (1, aspect, 1, aspect)
    for own, other in zip(ours.T, theirs.T, strict=True):
        assert ks_2samp((own + 3) // 10, (other + 3) // 10).pvalue > 0.001


def test_the_centre_crop_is_224_of_256_on_the_short_side():
    assert draws_of(View(crop="centre"), 1, aspect=2, side=256)["box"].tolist() == [[16, 72, 224, 112]]


def test_byols_two_views_differ_as_published():
    first, second = (draws_of(preset_named("byol").view(number), 20_000) for number in range(2))
    shares = [(each != 0).mean() for each in (first["sigma"], second["sigma"], first["solarise"], second["solarise"])]
    assert shares == pytest.approx([1, 0.1, 0, 0.2], abs=0.01)
    assert [first[step].mean() for step in ("flip", "jitter", "grey")] == pytest.approx([0.5, 0.8, 0.2], abs=0.01)
    assert first["amounts"].min(axis=0) == pytest.approx([0.6, 0.6, 0.8, -0.1], abs=0.001)
    assert len(np.unique(first["order"], axis=0)) == 24


def test_a_draw_depends_on_the_image_and_the_key_alone():
    view, ids = preset_named("aug_4").first, np.array([5, 3], np.uint64)
    assert (draw(view, ids, np.ones(2), SIDE, SIDE, (0,)) == draws_of(view, 8)[[5, 3]]).all()
    assert (draws_of(view, 8, key=(0, 1)) != draws_of(view, 8, key=(0, 2))).all()


def test_the_papers_presets():
    common = View(crop="random", flip_chance=0.5, jitter_chance=0.8, grey_chance=0.2)
    one = replace(common, jitter=(0.4, 0.4, 0.4, 0.1), blur_chance=0.5, solarise_chance=0.2)
    crop, shift = View(crop="random", crop_area=(0.05, 1)), View(crop="shifted", flip_chance=0.5)
    tables = {
        "baseline": replace(common, jitter=(0.8, 0.8, 0.8, 0.2), blur_chance=0.2),
        "aug_1": one,
        "aug_2": replace(one, turn_source=15),
        "aug_3": replace(one, cutout_chance=0.5),
        "aug_4": replace(one, turn_source=15, cutout_chance=0.5),
        "aug_5": one,
        "supervised_0": crop,
        "supervised_1": replace(crop, turn_crop=15),
        "supervised_2": replace(crop, turn_crop=15, blur_chance=0.2),
        "supervised_3": shift,
        "supervised_4": replace(shift, blur_chance=0.2),
        "supervised_5": replace(shift, blur_chance=0.2, turn_view=15),
    }
    assert {name: preset_named(name).first for name in tables} == tables
    assert [name for name in tables if not preset_named(name).normalise] == ["aug_5"]


def test_steps_can_be_removed():
    second = preset_named("byol, no-blur,no-grey").second
    assert (second.blur_chance, second.grey_chance, second.solarise_chance) == (0, 0, 0.2)
    with pytest.raises(RegraftError, match="Did you mean 'no-grey'"):
        preset_named("byol,no-gray")


@pytest.mark.parametrize(("size", "widest"), [(32, 2 / 7), (112, 1), (224, 2), (448, 2)])
def test_the_blur_shrinks_with_a_view_under_224_px(size, widest):
    sigmas = draw(View(blur_chance=1), np.arange(2000, dtype=np.uint64), np.ones(2000), size, size, (0,))["sigma"]
    assert (sigmas.min(), sigmas.max()) == pytest.approx((widest / 20, widest), rel=0.05)
