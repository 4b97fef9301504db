"""Recipes: TOML files of settings, shipped with regraft or written by its users."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regraft.core.declaring import Settings
from regraft.core.errors import RegraftError, unknown
from regraft.core.files import PathLike, check_format, read_text
from regraft.core.limits import RECIPE_BYTES

FORMAT = 1
_SHIPPED = Path(__file__).parent.parent / "recipes"


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.toml"))}


def pinned_settings(
    command: str, kind: type[Settings], recipe: PathLike | None, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings that the user has given, once they are checked. Keywords and flags win over the recipe."""
    pinned = {} if recipe is None else _read(recipe, command, kind)
    pinned |= {name: value for name, value in keywords.items() if value is not None}
    kind.from_layers(pinned)
    return pinned


def read_toml(path: Path, newest: int) -> dict[str, Any]:
    """Return a TOML file's content. A file that states no format is taken to have format 1."""
    try:
        content = tomllib.loads(read_text(path, RECIPE_BYTES, "plain text in"))
    except (ValueError, RecursionError) as error:
        raise RegraftError(
            f"{path} is not valid TOML: {error}. Write one name = value a line, with text in straight quotes."
        ) from None
    if not content:
        raise RegraftError(f"{path} holds no settings. Check that it was saved.")
    check_format(content.pop("format", 1), newest, path)
    return content


def _read(recipe: PathLike, command: str, kind: type[Settings]) -> dict[str, Any]:
    path = shipped_recipes().get(str(recipe), Path(recipe).expanduser())
    if not path.suffix and not path.is_file():
        raise unknown("recipe", recipe, shipped_recipes())
    content = read_toml(path, FORMAT)
    content.pop("about", None)
    meant_for = str(content.pop("command", command)).lower()
    if meant_for != command:
        raise RegraftError(f"{path} is a recipe for `{meant_for}`, not `{command}`. Pass it to that command.")
    settings = {name.replace("-", "_"): value for name, value in content.items()}
    if len(settings) < len(content):
        raise RegraftError(f"{path} gives a setting twice, once with - and once with _. Remove one.")
    try:
        kind.from_layers(settings)
    except RegraftError as error:
        raise RegraftError(f"{path}: {error}") from None
    return settings
