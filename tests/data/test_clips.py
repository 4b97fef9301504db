"""Clips give upright frames at their own times, to predict, to label and to learn from."""

import csv
import pickle
import socket
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import CLASSES, TINY, save, striped_set, stripes, write_clip

import regraft
from regraft import RegraftError
from regraft.data.images.clips import frame_at, open_clip
from regraft.data.images.files import UnreadableError
from regraft.data.sources import open_examples, open_splits
from regraft.tasks.whole_image.classification import Prediction

FORMATS = {
    "mp4": "libx264",
    "mov": "libx265",
    "mkv": "libx264",
    "webm": "libvpx",
    "avi": "mpeg4",
    "ts": "libx264",
    "wmv": "wmv2",
    "flv": "libx264",
}


def counting(count):
    """Frames whose brightness is eight times their number. The noise makes each about as large in the file."""
    noise = np.random.default_rng(0).integers(0, 5, (count, 48, 64, 1))
    return (noise + 8 * np.arange(count)[:, None, None, None] + np.zeros(3)).astype(np.uint8)


def number_of(pixels):
    return round((pixels.mean() - 1.5) / 8)


def frames_in(path, every=None):
    with open_clip(str(path)) as clip:
        return list(clip.frames(every))


def clip_of_class(path, kind, count=3, seed=0):
    """One frame a second, each of other stripes."""
    random = np.random.default_rng([kind, seed])
    return write_clip(path, [stripes(kind, random) for _ in range(count)], range(count))


@pytest.fixture(scope="module")
def model(model_folder):
    return regraft.load(model_folder)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_time_means_the_same_frame_in_a_row_in_a_list_and_after_a_seek(suffix, tmp_path):
    path = write_clip(tmp_path / f"50% a:b.{suffix}", counting(24), codec=FORMATS[suffix])
    assert [(time, number_of(pixels)) for time, pixels in frames_in(path)] == [(n / 10, n) for n in range(24)]
    assert [time for time, _ in frames_in(path, 0.3)] == [0, 0.3, 0.6, 0.9, 1.2, 1.5, 1.8, 2.1]
    listed = open_examples(path)
    assert ([item.name for item in listed.items], listed.skipped) == ([f"{path}#t={n}" for n in range(3)], ())
    for time in (0, 0.4, 0.5, 1.17, 2.3):
        assert number_of(frame_at(str(path), time)) == int(time * 10)
    with pytest.raises(UnreadableError, match="no frame at 9 s"):
        frame_at(str(path), 9)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_frame_rate_keeps_its_times(suffix, tmp_path):
    times = [0, 0.033, 0.05, 0.4, 0.95, 3, 3.02, 3.6]
    path = write_clip(tmp_path / f"clip.{suffix}", counting(8), times)
    assert [time for time, _ in frames_in(path)] == times
    assert [time for time, _ in frames_in(path, 0.5)] == [0, 0.95, 3, 3.6]
    assert number_of(frame_at(str(path), 2.9)) == 4


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_rotation_is_undone(turns, is_mirrored, tmp_path):
    """FFmpeg defines the display as the stored frame turned counter-clockwise, and then mirrored."""
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    path = write_clip(
        tmp_path / "clip.mov", [stored], prepare=lambda own: own.set_display_rotation(90 * turns, hflip=is_mirrored)
    )
    shown = np.rot90(stored, turns)[:, :: -1 if is_mirrored else 1]
    assert np.array_equal(frames_in(path)[0][1] > 128, shown > 128)
    assert np.array_equal(frame_at(str(path), 0) > 128, shown > 128)


def test_a_camcorders_wide_pixels_become_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert frames_in(write_clip(tmp_path / "clip.mp4", counting(1), prepare=widen))[0][1].shape == (48, 96, 3)


@pytest.mark.parametrize("suffix", ["avi", "mkv"])
def test_a_title_in_an_old_encoding_changes_nothing(suffix, tmp_path):
    def name(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = "Cafe terrace"

    path = write_clip(tmp_path / f"clip.{suffix}", counting(3), codec=FORMATS[suffix], prepare=name)
    assert path.read_bytes().count(b"Cafe terrace") == 2
    path.write_bytes(path.read_bytes().replace(b"Cafe terrace", "Café terrace".encode("latin-1")))
    assert [number_of(pixels) for _, pixels in frames_in(path)] == [0, 1, 2]


def test_frames_get_their_classes_and_photos_beside_them_no_time(model, photos, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", striped_set(1, seed=5)[0])
    photo = min((photos / "test" / "down").iterdir())
    rows = regraft.predict(model, [photo, clip], out=tmp_path / "rows.csv")
    expected = [(str(photo), None, "down"), *((str(clip), n / 10, name) for n, name in enumerate(CLASSES))]
    assert [(row.file, row.time, row.label) for row in rows] == expected
    assert all(isinstance(row, Prediction) for row in rows) and pickle.loads(pickle.dumps(rows)) == rows
    lines = (tmp_path / "rows.csv").read_text().splitlines()
    assert (lines[0], lines[3].split(",")[1]) == ("file,time,label,confidence,unfamiliar,error", "0.1000")
    assert model.probabilities(clip).argmax(axis=1).tolist() == [0, 1, 2]
    assert [row["time"] for row in regraft.predict(model, clip, every="200ms", probabilities=True)] == [0, 0.2]
    assert not hasattr(model.predict(photo)[0], "time")


@pytest.mark.parametrize(("suffix", "options"), [("mp4", {"movflags": "faststart"}), ("mkv", {})])
def test_a_cut_file_gives_the_frames_that_it_has_and_says_so(suffix, options, model, tmp_path, caplog):
    path = write_clip(tmp_path / f"clip.{suffix}", counting(30), **options)
    whole = model.predict(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    *rows, last = regraft.predict(model, path, draw=tmp_path / "drawn.mp4")
    assert 10 < len(rows) < 25 and [row.time for row in rows[:10]] == [row.time for row in whole[:10]]
    assert (last.file, last.time, last.label) == (str(path), None, None)
    assert "cut off or damaged" in last.error and last.error in caplog.text
    assert len(frames_in(tmp_path / "drawn.mp4")) == len(rows)
    assert "cut off or damaged" in open_examples(path).skipped[0].reason


def test_a_clip_whose_sound_goes_on_is_not_cut(tmp_path):
    with av.open(str(tmp_path / "clip.mkv"), "w") as container:
        video, sound = container.add_stream("mpeg4", rate=10), container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), layout="mono")
        silence.sample_rate = 8000
        for stream, frame in ((video, av.VideoFrame.from_ndarray(counting(1)[0])), (sound, silence)):
            container.mux([*stream.encode(frame), *stream.encode(None)])
    assert len(frames_in(tmp_path / "clip.mkv")) == 1


def test_a_file_that_is_no_clip_keeps_its_row(model, tmp_path):
    good = write_clip(tmp_path / "good.mp4", counting(8))
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "unfinished.mp4").write_bytes(good.read_bytes()[:2000])  # its index would have come last
    save(tmp_path / "other" / "photo.mp4", format="PNG")
    rows = regraft.predict(model, [tmp_path / "other" / "photo.mp4", *sorted(tmp_path.glob("*.mp4"))], every="1s")
    assert [bool(row.error) for row in rows] == [False, True, False, True]
    with pytest.raises(RegraftError, match=r"No image can be read.*before its index was written"):
        model.predict(tmp_path / "unfinished.mp4")


def test_a_playlist_opens_no_other_file_or_address(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "private.ts", counting(3))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/clip.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        texts = ["ffconcat version 1.0\nfile private.ts\n", playlist.format("private.ts"), playlist.format(address)]
        for name in ("list.mp4", "list.m3u8"):
            for text in texts:
                (tmp_path / name).write_text(text)
                with pytest.raises(RegraftError, match=r"not (a clip|an image) in a known format"):
                    model.predict(name)
        for name in (address, "concat:private.ts|private.ts", "file:private.ts"):
            with pytest.raises(RegraftError, match="does not exist"):
                model.predict(name)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    (tmp_path / "list.mp4").write_text(texts[0])
    with av.open("list.mp4") as unguarded:  # so the refusal is ours
        assert len(list(unguarded.decode())) == 3


def test_memory_does_not_grow_with_the_length_of_a_clip(model, tmp_path):
    """This sees Python's objects and NumPy's arrays. benchmarks/serve.py measures the whole process."""
    peaks = []
    for count in (260, 780):
        path = write_clip(tmp_path / f"{count}.avi", np.zeros((count, 32, 32, 3), np.uint8), codec="mpeg4")
        tracemalloc.start()
        assert sum(1 for _ in model.rows(path)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.25 * peaks[0]


def test_flags_that_do_not_suit_a_clip_are_refused(model, photos, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", counting(2))
    before = clip.read_bytes()
    for images, keywords, message in [
        (clip, {"every": "0.5"}, "Give a time with its unit"),
        (photos, {"every": "1s"}, "Leave --every out"),
        (clip, {"draw": clip, "overwrite": True}, "only if that is new"),
        ([clip, clip], {"draw": tmp_path / "new.mp4"}, "Name a new folder"),
        (clip, {"sort_into": tmp_path / "sorted"}, "Only image files can be sorted"),
    ]:
        with pytest.raises(RegraftError, match=message):
            regraft.predict(model, images, **keywords)
    assert (list(tmp_path.iterdir()), clip.read_bytes()) == ([clip], before)


def test_clips_among_photos_are_learnt_from_but_predicted_only_by_name(model, tmp_path, caplog):
    (
        save(tmp_path / "IMG_1.png"),
        clip_of_class(tmp_path / "IMG_1.MOV", 0),
        clip_of_class(tmp_path / "a" / "b.mp4", 0, 2),
    )
    assert [row.file for row in model.predict(tmp_path)] == [str(tmp_path / "IMG_1.png")]
    assert "b.mp4 (a clip among photos" in caplog.text
    assert len(model.predict(tmp_path / "a")) == 2
    names = [item.name.removeprefix(f"{tmp_path}/") for item in open_examples(tmp_path).items]
    assert names == ["IMG_1.png", "a/b.mp4#t=0", "a/b.mp4#t=1"]


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_a_table_names_frames_in_their_paths_or_by_a_time_and_may_label_a_whole_clip(tmp_path):
    clip = clip_of_class(tmp_path / "clips" / "a.mp4", 0, 2)
    tables = [
        [("file", "label"), ("a.mp4#t=0.000", "x"), ("C:\\old\\clips\\a.mp4#t=1", "x")],
        [("file", "Time", "label"), (clip, "0.0000", "x"), ("A.mp4", "1,0", "x")],
        [("file", "label"), ("a.mp4", "x")],
    ]
    for rows in tables:
        for data in (clip, clip.parent):
            (images,) = open_splits(data, write_rows(tmp_path / "labels.csv", rows)).values()
            assert [item.name for item in images.items] == [f"{clip}#t=0", f"{clip}#t=1"]
            assert (images.class_names(), images.unused, images.skipped) == (["x", "x"], (), ())
    for time in ("", "0:01", "nan", "-1"):
        table = write_rows(tmp_path / "labels.csv", [*tables[1], ("a.mp4", time, "y")])
        with pytest.raises(RegraftError, match=f"The time on .* 4 of .* is '{time}'"):
            open_splits(clip, table)
    (images,) = open_splits(clip, write_rows(tmp_path / "labels.csv", [*tables[1], ("a.mp4", "", "")])).values()
    assert (len(images), len(images.skipped)) == (2, 1)


def test_the_frames_of_a_clip_never_score_each_other(tmp_path, caplog):
    rows = [("file", "label", "split", "scene")]
    for kind, name in enumerate(CLASSES):
        for seed in range(2):
            clip = clip_of_class(tmp_path / "clips" / name / f"{seed}.mp4", kind, seed=seed)
            rows += [
                (f"{clip}#t={time}", name, "test" if time == 2 else "train", f"{clip} {time}") for time in range(3)
            ]
    table = write_rows(tmp_path / "labels.csv", rows)
    model = regraft.fit(tmp_path / "clips", labels=table, group_column="scene", **TINY)
    assert model.test is None and "Left out 6 of the 6 test images" in caplog.text
    assert (model.validation.images, model.validation.images_needed["image"]) == (12, 10 - 6)

    model = regraft.fit(tmp_path / "clips", unlabelled=tmp_path / "clips", **TINY)
    assert (model.classes, model.validation.images, model.validation.images_needed["image"]) == (CLASSES, 18, 10 - 6)
    assert "is of a labelled clip, so there is nothing more" in caplog.text
    with pytest.raises(RegraftError, match=r"3 images without a label.*--labels"):
        regraft.fit(clip, **TINY)
