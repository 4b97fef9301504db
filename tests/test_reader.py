import io

import numpy as np
import pillow_heif
import pytest
import torch
from helpers import png_claiming, save
from PIL import Image

from regraft import RegraftError
from regraft.data import store as store_module
from regraft.data.depth import DepthScale
from regraft.data.reader import UnreadableError, read_image
from regraft.data.sources import open_splits
from regraft.data.store import build_store

QUARTERS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 0]]], np.uint8)
UPRIGHT = QUARTERS.repeat(32, axis=0).repeat(48, axis=1)
# What a camera stores for each orientation tag, from the EXIF standard's own description.
STORED = {
    0: UPRIGHT,
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT, 1),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}
pillow_heif.register_heif_opener()


def read(content, side=8):
    return read_image(content, side, DepthScale())


def assert_upright(decoded):
    assert np.abs(decoded.pixels[1::5, 1::5].astype(int) - QUARTERS).max() < 40
    assert decoded.size == (96, 64)


def store_of(data, labels=None, side=8):
    return build_store(open_splits(data, labels)["train"], side)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic", "avif"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_upright(read(save(tmp_path / f"a.{suffix}", STORED[orientation].copy(), exif=exif.tobytes())))


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("P", "PNG"), ("P", "GIF"), ("RGB", "BMP"), ("RGB", "MPO")]
)
def test_colour_modes_and_formats_are_read_by_content(tmp_path, mode, kind):
    assert_upright(read(save(tmp_path / "a.WEBP", Image.fromarray(UPRIGHT).convert(mode), format=kind)))


@pytest.mark.parametrize(
    ("mode", "value", "expected"), [("L", 77, 77), ("1", 1, 255), ("I;16", 257 * 77, 77), ("F", 0.2, 51)]
)
def test_grey_becomes_rgb(tmp_path, mode, value, expected):
    assert (read(save(tmp_path / "a.tiff", Image.new(mode, (5, 5), value))).pixels == expected).all()


@pytest.mark.parametrize(
    ("mode", "value", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), {}, 255),
        ("LA", (0, 128), {}, 127),
        ("P", 0, {"transparency": 0}, 255),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}, 255),
        ("I;16", 9, {"transparency": 9}, 255),
    ],
)
def test_transparency_lies_on_white(tmp_path, mode, value, options, expected):
    assert (read(save(tmp_path / "a.png", Image.new(mode, (5, 5), value), **options)).pixels == expected).all()


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (np.uint16, (100, 200), (100, 200)),
        (np.uint16, (341, 1023), (85, 255)),
        (np.uint16, (819, 1638), (51, 102)),
        (np.uint16, (257, 5140), (1, 20)),
        (np.float32, (0.2, 0.4), (51, 102)),
        (np.float32, (-1000, 3000), (0, 255)),
    ],
)
def test_deep_images_share_one_scale(tmp_path, dtype, values, expected):
    for number, value in enumerate(values):
        save(tmp_path / "a" / f"{number}.tiff", np.full((4, 4), value, dtype))
    assert tuple(store_of(tmp_path).take(np.arange(2))[:, 0, 0, 0]) == expected


def test_first_frame_is_read_and_stacks_are_named_even_from_the_cache(tmp_path, caplog):
    frames = {"save_all": True, "append_images": [Image.new("RGB", (96, 64))]}
    assert_upright(read(save(tmp_path / "a" / "film.gif", UPRIGHT, **frames)))
    assert_upright(read(save(tmp_path / "a" / "stack.tiff", UPRIGHT, **frames)))
    store_of(tmp_path), store_of(tmp_path)
    assert caplog.text.count("stack.tiff") == 2
    assert "film.gif" not in caplog.text


def test_a_thin_image_is_seen_whole():
    pixels = np.zeros((10, 800, 3), np.uint8)
    pixels[:, :100] = pixels[:, -100:] = 255
    assert (read(pixels).pixels[:, [0, -1]] > 200).all()


def test_arrays_tensors_and_pil_images_agree():
    tensor = torch.from_numpy(UPRIGHT).permute(2, 0, 1)
    for form in (Image.fromarray(UPRIGHT), tensor, tensor / 255, tensor.numpy(), UPRIGHT / 255):
        assert (read(form).pixels == read(UPRIGHT).pixels).all()


def encoded(kind, **options):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)).save(file, kind, **options)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("cut.jpg", encoded("JPEG")[:-2000], "truncated"),
        ("cut.png", encoded("PNG")[:-2000], "truncated"),
        ("empty.jpg", b"", "empty"),
        ("missing.jpg", None, "missing"),
        ("page.jpg", b"<html>Not found</html>", "known format"),
        ("photo.NEF", encoded("TIFF"), "RAW"),
        ("renamed.tif", encoded("TIFF", tiffinfo={50706: b"\1\4\0\0"}), "RAW"),
        ("bands.tif", encoded("TIFF").replace(b"\x15\1\3\0\1\0\0\0\3", b"\x15\1\3\0\1\0\0\0\6"), "multispectral"),
        ("huge.png", png_claiming(30_000, 20_000), "600,000,000 pixels; the limit is 500,000,000"),
        ("vast.png", png_claiming(100_000, 100_000), "10000000000 pixels; the limit is 500,000,000"),
        ("large.png", png_claiming(16_000, 12_500), "truncated"),  # a phone's 200 megapixels pass the limit
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_images_give_their_reason(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UnreadableError, match=reason):
        read(tmp_path / name)


def damaged_set(folder, good, bad):
    for number in range(good):
        save(folder / "ab"[number % 2] / f"{number}.png")
    for number in range(bad):
        (folder / "a" / f"bad{number}.png").write_bytes(b"")
    return folder


@pytest.mark.parametrize(("good", "bad"), [(4, 1), (40, 4)])
def test_a_few_unreadable_images_are_skipped_and_listed(tmp_path, caplog, good, bad):
    store = store_of(damaged_set(tmp_path, good, bad))
    assert (len(store), len(store.images.skipped)) == (good, bad)
    assert "bad0.png (the file is empty)" in caplog.text


def test_many_unreadable_images_stop(tmp_path):
    with pytest.raises(RegraftError, match="4 of the 24 images"):
        store_of(damaged_set(tmp_path, 20, 4))


def test_an_emptied_class_stops(tmp_path):
    (damaged_set(tmp_path, 20, 0) / "c").mkdir()
    (tmp_path / "c" / "only.jpg").write_bytes(b"")
    with pytest.raises(RegraftError, match="No image of the class c"):
        store_of(tmp_path)


def test_the_store_notices_a_changed_file_and_a_damaged_cache(tmp_path):
    path = save(tmp_path / "a" / "1.png", np.zeros((8, 8, 3), np.uint8))
    assert store_of(tmp_path).take(np.arange(1)).max() == 0
    save(path, np.full((8, 8, 3), 9, np.uint8))
    kept = store_of(tmp_path).pixels.filename
    kept.write_bytes(b"short")
    assert (store_of(tmp_path).take(np.arange(1)) == 9).all()


def test_without_disk_space_the_store_decodes_as_it_goes(tmp_path, monkeypatch):
    damaged_set(tmp_path, 12, 1)
    with monkeypatch.context() as patch:
        patch.setattr(store_module.cache, "free_bytes", lambda: 0)
        streamed = store_of(tmp_path)
    stored, rows = store_of(tmp_path), np.array([11, 0, 7])
    assert streamed.pixels is None
    assert stored.pixels is not None
    assert (streamed.take(rows) == stored.take(rows)).all()
    assert streamed.fingerprint() == stored.fingerprint()
