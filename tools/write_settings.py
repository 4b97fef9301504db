"""Write the settings' Python keywords and their tables in the manual, from their declarations."""

import json
import re
import types
import typing
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from regraft.core import settings
from regraft.core.declaring import Settings
from regraft.tasks.registry import TASKS

ROOT = Path(__file__).parent.parent
OF_FIT = list(dict.fromkeys(entry.settings_type for entry in TASKS.values()))
KEYWORDS = {
    "FitKeywords": OF_FIT,
    "DistillKeywords": [settings.DistillSettings],
    "PretrainKeywords": [settings.PretrainSettings],
}
# What a caller may give, where that is more than the setting holds.
GIVEN_AS = {"encoder": "PathLike", "time": "str | float", "latency": "str | float", "normal": "str | int"}
GIVEN_AS |= dict.fromkeys(("head", "objective", "projector", "protocol"), "str")


def type_text(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return type_text(arguments[0])
    if origin is Literal:
        return f"Literal{json.dumps(arguments)}"
    return f"Sequence[{type_text(arguments[0])}]" if origin is tuple else hint.__name__


def typed_dict(name: str, kinds: list[type[Settings]], inherited: type[Settings] = Settings) -> str:
    hints = {key: hint for kind in kinds for key, hint in typing.get_type_hints(kind).items()}
    own = {
        key: GIVEN_AS.get(key) or type_text(hint) for key, hint in hints.items() if key not in inherited.declarations()
    }
    parent = "TypedDict" if inherited is Settings else "TrainingKeywords"
    return f"class {name}({parent}, total=False):\n" + "".join(f"    {key}: {own[key]} | None\n" for key in own)


def keywords() -> str:
    shared = typed_dict("TrainingKeywords", [settings.TrainSettings])
    own = [typed_dict(name, kinds, settings.TrainSettings) for name, kinds in KEYWORDS.items()]
    return "\n\n".join([shared, *own, typed_dict("DiagnoseKeywords", [settings.DiagnoseSettings])])


def table(kind: Any) -> Iterator[str]:
    """Yield the lines on the settings that a class adds, and on the defaults that it changes."""
    title, _, note = kind.__doc__.partition(". ")
    yield from (f"### {title.rstrip('.')}", "", *([note, ""] if note else []))
    yield from ("| Setting | Meaning | Default |", "|---|---|---|")
    changed = []
    for own in filter(lambda own: own.name in kind.__annotations__, fields(kind)):
        default = "" if own.default in (None, ()) else json.dumps(own.default).strip('"')
        if not own.metadata:
            changed.append(f"`{own.name}` {default}")
            continue
        declared, choices = own.metadata["declaration"], re.fullmatch(r"Literal\[(.*)\]", type_text(own.type))
        name = f"`{own.name}`" + ("" if declared.flag is None else " ⚑")
        meaning = declared.meaning + (f" One of {choices[1].replace(chr(34), '`')}." if choices else "")
        yield f"| {name} | {meaning} | {declared.usually or default} |"
    yield from ("", *([f"Other defaults: {', '.join(changed)}.", ""] if changed else []))


def tables() -> str:
    shared = [settings.RunSettings, settings.EncoderSettings, settings.TrainSettings, settings.GraftSettings]
    others = [settings.DistillSettings, settings.PretrainSettings, settings.DiagnoseSettings]
    return "\n".join(line for kind in (*shared, *OF_FIT, *others) for line in table(kind))


def updated_files() -> dict[Path, str]:
    """Return each file with its generated part, which follows the line that names `make settings`, made anew."""
    updated = {}
    for path, part in {ROOT / "src/regraft/core/keywords.py": keywords(), ROOT / "docs/settings.md": tables()}.items():
        before, marker, _ = re.split(r"(.*is written by `make settings`.*\n+)", path.read_text("utf-8"))
        after = re.search(r"\n\nclass FitArguments.*", path.read_text("utf-8"), re.DOTALL)
        updated[path] = before + marker + part + (after[0] if after else "")
    return updated


if __name__ == "__main__":
    for path, text in updated_files().items():
        path.write_text(text, "utf-8")
