import io
import json
import os
import struct
import subprocess
import sys
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from helpers import TINY, png_claiming, save, striped_set
from PIL import Image

import regraft
from regraft import RegraftError
from regraft.core.migration import migrated_model
from regraft.data import store as store_module
from regraft.data.images import files as image_files
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import UnreadableError, is_image, read_image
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
        (np.uint16, (819, 3276), (51, 204)),
        (np.uint16, (5461, 16383), (85, 255)),
        (np.uint16, (257, 51400), (1, 200)),
        (np.uint16, (29000, 31000), (0, 255)),
        (np.float32, (0.2, 0.8), (51, 204)),
        (np.float32, (20, 200), (20, 200)),
        (np.float32, (0.002, 0.004), (0, 255)),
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
    for name in ("moving.png", "moving.webp", "phone.mpo"):
        assert_upright(read(save(tmp_path / "a" / name, UPRIGHT, **frames)))
    save(tmp_path / "a" / "still.gif", UPRIGHT)
    store_of(tmp_path), store_of(tmp_path)
    named = {path.name: caplog.text.count(path.name) for path in (tmp_path / "a").iterdir()}
    assert named == {"film.gif": 2, "stack.tiff": 2, "moving.png": 2, "moving.webp": 2, "phone.mpo": 0, "still.gif": 0}


def test_predict_says_that_only_the_first_frame_is_read(tmp_path, model_folder, caplog):
    film = save(tmp_path / "film.gif", UPRIGHT, save_all=True, append_images=[Image.new("RGB", (96, 64))])
    for _ in range(2):  # the second time, the features may come from the cache
        caplog.clear()
        assert len(regraft.predict(model_folder, film)) == 1
        assert f"Only the first frame or page is read of {film}" in caplog.text


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "heic"])
@pytest.mark.parametrize("size", [(640, 636), (636, 640)])
def test_a_nearly_square_photo_keeps_its_width_and_height(tmp_path, suffix, size):
    size = size if suffix == "jpg" else (size[0] - 576, size[1] - 576)  # only JPEG is decoded at a fraction of its size
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        path = save(tmp_path / f"{orientation}.{suffix}", Image.new("RGB", size), exif=exif.tobytes())
        assert read_image(path, 8, DepthScale()).size == (size[::-1] if orientation > 4 else size)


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


def test_a_mapped_file_is_never_replaced_or_deleted(tmp_path, monkeypatch):
    save(tmp_path / "a" / "1.png", np.full((8, 8, 3), 9, np.uint8))
    mapped = Path(store_of(tmp_path).pixels.filename)

    def as_on_windows(action):
        def guarded(*paths, **options):
            if mapped in map(Path, paths):
                raise PermissionError("the file is mapped")
            return action(*paths, **options)

        return guarded

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, as_on_windows(getattr(os, name)))
    with mapped.open("r+b") as damaged:
        damaged.write(b"damage")
    rebuilt = store_of(tmp_path)
    assert (rebuilt.take(np.arange(1)) == 9).all()
    assert mapped.read_bytes().startswith(b"damage")
    assert store_of(tmp_path).pixels.filename == rebuilt.pixels.filename


def test_pillow_is_left_as_it_was_found(tmp_path):
    program = """
import sys
from PIL import Image
from regraft.data.images.depth import DepthScale
from regraft.data.images.items import FileItem
from regraft.data.images.reader import read_all

Image.MAX_IMAGE_PIXELS = 10
results = list(read_all([FileItem(path) for path in sys.argv[1:] * 8], 8, DepthScale()))
assert [result.size for result in results[:2]] == [(96, 64)] * 2 and "missing" in results[2], results
assert Image.MAX_IMAGE_PIXELS == 10 and "HEIF" not in Image.OPEN and ".heic" not in Image.EXTENSION
"""
    files = [save(tmp_path / "a.heic", UPRIGHT), save(tmp_path / "a.tiff", UPRIGHT), tmp_path / "missing.png"]
    subprocess.run([sys.executable, "-W", "error", "-c", program, *files], check=True)


def test_heic_without_its_extra_names_it_and_is_read_once_it_is_there(tmp_path, monkeypatch):
    damaged_set(tmp_path, 4, 0)
    nameless = save(tmp_path / "a" / "photo", UPRIGHT, format="HEIF")
    with monkeypatch.context() as patch:
        patch.setattr(image_files, "find_spec", lambda name: None)
        assert is_image(str(nameless))
        assert "pip install pillow-heif" in store_of(tmp_path).images.skipped[0].reason
    assert len(store_of(tmp_path)) == 5


def tiff_of(values, order="<", deflated=False, tags=None):
    """Return a TIFF file of (height, width, bands) values, written without any image library."""
    height, width, bands = values.shape
    data = values.astype(values.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if deflated else data
    data += bytes(len(data) % 2)
    tags = {256: [width], 257: [height], 258: [values.itemsize * 8] * bands, 259: [8 if deflated else 1]} | (tags or {})
    tags = {262: [2], 273: [8], 277: [bands], 278: [height], 279: [len(data)]} | tags
    table, tail = struct.pack(f"{order}H", len(tags)), b""
    after_table = 8 + len(data) + 6 + 12 * len(tags)
    for tag, own in sorted(tags.items()):
        packed = struct.pack(f"{order}{len(own)}H", *own)
        table += struct.pack(f"{order}HHI", tag, 3, len(own))
        table += struct.pack(f"{order}I", after_table + len(tail)) if len(packed) > 4 else packed.ljust(4, b"\0")
        tail += packed if len(packed) > 4 else b""
    start = b"II*\0" if order == "<" else b"MM\0*"
    return start + struct.pack(f"{order}I", 8 + len(data)) + data + table + bytes(4) + tail


def png_of(values):
    """Return a 16-bit PNG file of (height, width, 2 to 4) values."""
    height, width, bands = values.shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )


def with_band(values, band):
    return np.dstack([values, np.broadcast_to(band, values.shape[:2]).astype(values.dtype)])


def stored_pixels(folder, files):
    """Return the pixels of 32 × 32 images after a scale was fitted to them. They are files' bytes, or arrays."""
    (folder / "a").mkdir(parents=True)
    for number, content in enumerate(files):
        path = folder / "a" / f"{number}.tif"
        path.write_bytes(content) if isinstance(content, bytes) else save(path, content)
    return store_of(folder, side=32).take(np.arange(len(files)))


PHOTOS, KINDS = striped_set(4)
GREYS = PHOTOS[..., 0]
DEEP_COLOUR = {
    "tiff": tiff_of,
    "big-endian tiff": lambda values: tiff_of(values, ">"),
    "deflated tiff": lambda values: tiff_of(values, deflated=True),
    "deflated big-endian tiff": lambda values: tiff_of(values, ">", deflated=True),
    "turned tiff": lambda values: tiff_of(np.rot90(values), tags={274: [6]}),
    "tiff with infrared": lambda values: tiff_of(with_band(values, 300), tags={338: [2]}),
    "tiff with a spare band": lambda values: tiff_of(with_band(values, 300), tags={338: [0]}),
    "opaque premultiplied tiff": lambda values: tiff_of(with_band(values, 65535), tags={338: [1]}),
    "png": png_of,
    "opaque png": lambda values: png_of(with_band(values, 65535)),
    "ppm": lambda values: b"P6 32 32 65535\n" + values.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("bits", [8, 10, 14, 16])
@pytest.mark.parametrize("kind", DEEP_COLOUR)
def test_deep_colour_gives_the_pixels_of_its_8_bit_twin(tmp_path, kind, bits):
    deep = (PHOTOS[:3] / 255 * (2**bits - 1)).round().astype(np.uint16)
    assert np.array_equal(stored_pixels(tmp_path, [DEEP_COLOUR[kind](each) for each in deep]), PHOTOS[:3])


@pytest.mark.parametrize("opaque", [65535, 63421])
def test_deep_transparency_lies_on_white(tmp_path, opaque):
    alpha = np.where(np.arange(32) < 16, opaque, 0)
    files = [png_of(with_band(values.astype(np.uint16), alpha)) for values in (PHOTOS[0], GREYS[0])]
    colour, grey = stored_pixels(tmp_path, files)
    expected = 255 - (255 - PHOTOS[0, :, :16]) * (opaque / 65535)
    assert colour[:, :16] == pytest.approx(expected, abs=0.9)
    assert grey[:, :16, 0] == pytest.approx(expected[..., 0], abs=0.9)
    assert (colour[:, 16:] == 255).all() and (grey[:, 16:] == 255).all()


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ((PHOTOS[0] / 255).astype(np.float32), {"photometric": "rgb"}),
        (PHOTOS[0].astype(np.int16), {"photometric": "rgb", "compression": "zlib"}),
        (PHOTOS[0].astype(np.uint16), {"photometric": "minisblack", "planarconfig": "contig"}),
        (PHOTOS[0].astype(np.uint16).transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_rarer_tiff_files_need_tifffile(tmp_path, monkeypatch, values, options):
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", values, **options)
    with monkeypatch.context() as patch, pytest.raises(UnreadableError, match="pip install tifffile"):
        patch.setattr(image_files, "find_spec", lambda name: None)
        read(tmp_path / "a.tif")
    assert np.array_equal(stored_pixels(tmp_path, [(tmp_path / "a.tif").read_bytes()])[0], PHOTOS[0])


@pytest.mark.parametrize("marking", [{}, {338: [0]}, {338: [1]}, {338: [2]}])
@pytest.mark.parametrize("band", [0, GREYS[1] // 2])
def test_a_fourth_band_without_an_opaque_pixel_keeps_the_colours(marking, band):
    four_bands = with_band(PHOTOS[0], band)
    for content in (tiff_of(four_bands, tags=marking), four_bands, four_bands / 255):
        assert np.array_equal(read(content, 32).pixels, PHOTOS[0])


@pytest.mark.parametrize(
    ("dtype", "unit", "odd_value", "pixels", "images"),
    [
        (np.float32, 1 / 255, -9999, 16, 1),
        (np.float32, 1 / 255, -9999, 700, 12),
        (np.float32, 1, -3.4028235e38, 1024, 1),
        (np.float32, 1 / 255, np.nan, 300, 3),
        (np.float32, 1 / 255, np.inf, 300, 3),
        (np.float32, 1 / 255, 812.5, 3, 12),
        (np.float32, 1 / 255, 812.5, 500, 1),
        (np.int32, 1023 / 255, -32768, 300, 12),
        (np.uint16, 4095 / 255, 65535, 300, 12),
        (np.uint16, 4095 / 255, 40000, 5, 12),
    ],
)
def test_no_data_values_and_outliers_do_not_set_the_scale(tmp_path, dtype, unit, odd_value, pixels, images):
    deep = (GREYS * unit).astype(dtype)
    deep.reshape(12, -1)[:images, :pixels] = odd_value
    is_real = np.ones(deep.shape, bool)
    is_real.reshape(12, -1)[:images, :pixels] = False
    assert np.array_equal(stored_pixels(tmp_path, deep)[..., 0][is_real], GREYS[is_real])


def test_a_stated_no_data_value_is_black(tmp_path):
    deep = (GREYS / 255).astype(np.float32)
    deep[:, :16] = 1.7
    for number, values in enumerate(deep):
        save(tmp_path / "a" / f"{number}.tif", values, tiffinfo={42113: "1.7"})
    pixels = store_of(tmp_path, side=32).take(np.arange(12))[..., 0]
    assert np.array_equal(pixels[:, 16:], GREYS[:, 16:]) and not pixels[:, :16].any()


def test_a_narrow_band_of_values_fills_the_8_bits_whatever_the_border(tmp_path):
    thermal = 29000 + GREYS.astype(np.uint16) * 3
    thermal[:, :8] = 0
    content = stored_pixels(tmp_path, thermal)[:, 8:, :, 0]
    assert (content.min(), content.max()) == (0, 255)
    assert np.corrcoef(content.ravel(), GREYS[:, 8:].ravel())[0, 1] > 0.999


def test_a_training_image_in_other_units_is_named_and_kept(tmp_path, caplog):
    deep = (GREYS / 255).astype(np.float32)
    deep[7] *= 255
    assert np.array_equal(stored_pixels(tmp_path, deep)[:7, ..., 0], GREYS[:7])
    assert "7.tif are far from those of the other images" in caplog.text
    store = store_of(tmp_path)
    assert len(build_store(store.images, 16, store.scale)) == 12


def scale_after(images):
    """Return the scale of a model that was fitted on the arrays, saved and loaded."""
    return DepthScale.from_json(json.loads(json.dumps(asdict(store_of(images, KINDS).scale))))


NORMALISED = (PHOTOS / 255 - 0.45) / 0.225
TWELVE_BITS = (PHOTOS / 255 * 4095).round().astype(np.uint16)


@pytest.mark.parametrize("fitted_on", [PHOTOS, PHOTOS / 255, PHOTOS * 1.0, PHOTOS.astype(np.int64)])
def test_arrays_are_scaled_where_only_one_reading_makes_sense(fitted_on):
    scale, photo = scale_after(fitted_on), PHOTOS[0]
    for form in (photo / 255, photo * 1.0, photo + 0.25, photo.astype(np.int64), torch.tensor(GREYS[0]).bfloat16()):
        assert np.array_equal(read_image(form, 32, scale).pixels[..., 0], GREYS[0])


def test_dull_photos_as_floats_get_the_pixels_of_their_files():
    dull = PHOTOS // 2 + 40
    assert np.array_equal(store_of(dull / 255, KINDS, side=32).take(np.arange(12)), dull)


def test_a_deep_model_takes_its_own_units_in_any_type():
    scale = scale_after(TWELVE_BITS)
    for form in (TWELVE_BITS[0].astype(np.float32), TWELVE_BITS[0].astype(np.int64)):
        assert np.array_equal(read_image(form, 32, scale).pixels, PHOTOS[0])
    with_hot_spot = TWELVE_BITS[0].copy()
    with_hot_spot[:8] = 30000
    assert np.array_equal(read_image(with_hot_spot, 32, scale).pixels[8:], PHOTOS[0, 8:])


@pytest.mark.parametrize(
    ("fitted_on", "given", "cure"),
    [
        (PHOTOS, NORMALISED, "from 0 to 255 or 0 to 1"),
        (PHOTOS / 255, PHOTOS / 127.5 - 1, "from 0 to 255 or 0 to 1"),
        (PHOTOS, TWELVE_BITS, "save it with 8 bits"),
        (NORMALISED, PHOTOS * 1.0, "in the units of the training images"),
        (TWELVE_BITS, PHOTOS / 255, "in the units of the training images"),
        (TWELVE_BITS, TWELVE_BITS * 16, "in the units of the training images"),
        (TWELVE_BITS * 16, TWELVE_BITS // 4, "in the units of the training images"),
    ],
)
def test_values_without_a_single_reading_are_refused(fitted_on, given, cure):
    scale = scale_after(fitted_on)
    with pytest.raises(UnreadableError, match=cure):
        read_image(given[0], 32, scale)
    assert read_image(fitted_on[0], 32, scale).pixels.std() > 30


def test_dark_frames_are_read_where_the_training_images_had_some():
    with_dark_frames = TWELVE_BITS.copy()
    with_dark_frames[:4] //= 100
    dark = read_image(TWELVE_BITS[0] // 200, 32, scale_after(with_dark_frames))
    assert dark.pixels.max() == 1


def test_a_saved_model_predicts_arrays_as_it_does_8_bit_images(tmp_path):
    regraft.fit(PHOTOS, KINDS, out=tmp_path, **TINY)
    model = regraft.load(tmp_path)
    expected = regraft.evaluate(model, PHOTOS, KINDS)
    for form in (PHOTOS.astype(np.float32), PHOTOS.astype(np.int64)):
        assert regraft.evaluate(model, form, KINDS).accuracy == expected.accuracy > 0.6
    with pytest.raises(RegraftError, match="without normalising"):
        regraft.evaluate(model, NORMALISED, KINDS)


def test_a_model_of_the_first_format_keeps_its_scale_and_its_reading():
    config = migrated_model({"format": 1, "preprocessing": {"depth": {"integers": [0, 65535], "floats": [-9999, 1]}}})
    stored = DepthScale.from_json(config["preprocessing"]["depth"])
    scale = DepthScale.from_json(json.loads(json.dumps(asdict(stored))))

    def pixels(content):
        return read_image(content, 32, scale).pixels

    assert np.array_equal(pixels(tiff_of(TWELVE_BITS[0])), TWELVE_BITS[0] >> 8)
    assert np.array_equal(pixels(TWELVE_BITS[0]), (TWELVE_BITS[0] / 257).round())
    assert (pixels(with_band(PHOTOS[0], 0)) == 255).all()
    assert (pixels(Image.fromarray(GREYS[0] / np.float32(255))) == 255).all()
    assert np.array_equal(pixels(PHOTOS[0].astype(np.int64)), PHOTOS[0])
