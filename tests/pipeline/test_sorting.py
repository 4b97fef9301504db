"""`predict --sort-into` copies, never overwrites, and stays inside its folder."""

import shutil
from pathlib import Path, PureWindowsPath

import pytest
from helpers import TINY, save, striped_set
from hypothesis import given, settings
from hypothesis import strategies as st
from killer import posix
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.pipeline.sorting import folder_names


def files_under(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("flags", [[], ["--probabilities"]])
def test_each_readable_image_is_copied_into_the_folder_of_its_answer(model_folder, photos, tmp_path, flags):
    images = shutil.copytree(photos / "test", tmp_path / "images")
    expected = {
        f"{row.label}/{Path(row.file).name}": Path(row.file).read_bytes()
        for row in regraft.predict(model_folder, images)
    }
    (images / "across" / "00.png").write_text("no image")
    before = files_under(images)
    words = ["predict", str(model_folder), str(images), "--sort-into", str(tmp_path / "sorted"), *flags]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert len(result.stdout.splitlines()) == 20
    assert files_under(tmp_path / "sorted") == expected
    assert files_under(images) == before


def test_nothing_is_overwritten_and_sorting_again_adds_nothing(model_folder, photos, tmp_path):
    image = (photos / "test" / "down" / "12.png").read_bytes()
    for name, content in {"a/é.png": image, "b/é.png": image, "sorted/down/é.png": b"mine"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(content)
    for _ in range(2):  # the second run also finds the copies among its images
        regraft.predict(model_folder, tmp_path, sort_into=tmp_path / "sorted", overwrite=True)
        assert files_under(tmp_path / "sorted") == {
            "down/é.png": b"mine",
            "down/é (2).png": image,
            "down/é (3).png": image,
        }


def test_an_image_goes_to_each_of_its_tags_and_no_name_leads_outside(tmp_path):
    pixels, kinds = striped_set(8)
    files = [save(tmp_path / "images" / f"{number}.png", image) for number, image in enumerate(pixels)]
    tags = [["../out", str(tmp_path / "absolute")], [], [".."]]
    model = regraft.fit(files, [tags[kind] for kind in kinds], task="multilabel", **TINY)
    regraft.predict(model, files[::8], sort_into=tmp_path / "sorted")
    absolute = str(tmp_path / "absolute").replace("/", "_")
    assert set(files_under(tmp_path / "sorted")) == {"_._out/0.png", f"{absolute}/0.png", "no tags/8.png", "__/16.png"}
    assert {path.name for path in tmp_path.iterdir()} == {"images", "sorted"}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text("aA./\\: é\0", max_size=4) | st.sampled_from(["CON", "nul.txt", "é" * 500]), unique=True))
def test_every_answer_has_one_plain_folder_of_its_own(answers):
    names = list(folder_names(answers).values())
    assert len({name.casefold() for name in names}) == len(answers)
    for name in names:
        path = PureWindowsPath(name)
        assert path.parts == (name,) and not path.drive and name.upper().partition(".")[0] not in ("CON", "NUL")
        assert name == name.strip(". ") and len(name.encode()) < 256 and "\0" not in name


def test_what_cannot_be_sorted_is_refused(model_folder, photos, tmp_path):
    pixels, kinds = striped_set(3)
    with pytest.raises(RegraftError, match="Only image files"):
        regraft.predict(model_folder, pixels, sort_into=tmp_path)
    with pytest.raises(RegraftError, match="no classes to sort"):
        regraft.predict(regraft.fit(pixels, kinds, task="regression", **TINY), photos, sort_into=tmp_path)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "down").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(RegraftError, match="is a link"):
        regraft.predict(model_folder, photos / "test" / "down", sort_into=tmp_path)
    assert files_under(tmp_path) == {}
    regraft.predict(model_folder, photos / "test" / "down", sort_into=tmp_path / "new")
    assert len(files_under(tmp_path / "new")) == 6


@posix
def test_a_private_photo_stays_private(model_folder, tmp_path):
    save(tmp_path / "1.png").chmod(0o600)
    regraft.predict(model_folder, tmp_path / "1.png", sort_into=tmp_path / "sorted")
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("sorted/*/*")] == [0o600]
