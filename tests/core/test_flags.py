"""A Python caller reads keywords where the command line shows flags."""

import sys

import pytest
import typer

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.core.flags import with_keywords
from regraft.core.progress import say, warn


def test_errors_warnings_and_messages_name_keywords_unless_the_command_line_runs(
    model_folder, photos, monkeypatch, caplog, capsys
):
    with pytest.raises(RegraftError, match="another --out, or replace it with --overwrite") as caught:
        regraft.fit(photos / "train", out=model_folder)
    monkeypatch.delitem(sys.modules, "regraft.cli")
    assert "another out=, or replace it with overwrite=True" in str(caught.value)
    warn("Add --scratch."), say("Add --resume.")
    assert "Add scratch=True." in caplog.text
    assert "Add resume=True." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give a longer --time, or --size 448.", "Give a longer time=, or size=448."),
        ("Add --time 10m, or --recall 0.95.", 'Add time="10m", or recall=0.95.'),
        ("Use --head cvt-1/2, an earlier --cut or more.", 'Use head="cvt-1/2", an earlier cut= or more.'),
        ("--task is tags. Leave --task out.", "task= is tags. Leave task= out."),
        ("Add --labels /my photos/a --out b.csv. Or not.", 'Add labels="/my photos/a --out b.csv". Or not.'),
        ("A table's --labels, and a model's --size.", "A table's labels=, and a model's size=."),
        ("/a --out b/c is a file. Choose another --out.", "/a --out b/c is a file. Choose another out=."),
    ],
)
def test_flags_become_keywords(message, expected):
    assert with_keywords(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "There is no class '--overwrite', nor 'it's --out there'.",
        "Cannot read cat --seed 5 --ar 3:2.PNG, --out.csv, a--size or --outside.",
        r"Cannot read C:\photos --test\1.",
        "Run `regraft suggest --random`, or `pip install --upgrade timm`.",
        "Next: regraft fit 'my photos' --labels labels.csv --task multilabel --out model",
    ],
)
def test_users_text_and_shell_commands_stay(message):
    assert with_keywords(message) == message


def test_every_flag_and_command_is_known():
    for name, command in typer.main.get_command(app).commands.items():
        assert with_keywords(f"regraft {name} --out") == f"regraft {name} --out"
        for option in command.params:
            flag = option.opts[0]
            if flag.startswith("--") and flag not in ("--json", "--no-browser", "--list", "--clear"):  # no keywords
                assert with_keywords(flag) == flag[2:].replace("-", "_") + ("=True" if option.is_flag else "=")
