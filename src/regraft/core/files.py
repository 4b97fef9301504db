"""Reading text, and writing files so that a crash leaves either the old one or the new one."""

import json
import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from regraft.core.errors import RegraftError
from regraft.core.limits import CONFIG_BYTES, Limit

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


def partial_path(path: Path) -> Path:
    """Return a new hidden name beside `path`, to write under until the content is complete."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


@contextmanager
def writing_errors_named(path: Path) -> Iterator[None]:
    """Turn a failure of the file system into a message with its cure."""
    try:
        yield
    except OSError as error:
        raise RegraftError(
            f"Cannot write {path}: {error.strerror or error}. Free some space, or choose another place."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` if the block ends without an error."""
    partial = partial_path(path)
    try:
        with writing_errors_named(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def new_file(name: PathLike, suffixes: Collection[str], overwrite: bool) -> Path:
    """Return the path of an output file, once its suffix is checked and it is known to be free or replaceable."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise RegraftError(f"Cannot write to {path}. Name a file that ends in {' or '.join(suffixes)}.")
    if path.exists() and not overwrite:
        raise RegraftError(f"{path} already exists. Choose another --out, or replace it with --overwrite.")
    return path


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def read_text(path: Path, limit: Limit, kind: str) -> str:
    """Return a UTF-8 file's text. `kind` names its file type in the advice on saving it."""
    try:
        limit.check(path.stat().st_size, path)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise RegraftError(f"{path} is not UTF-8 text. Open it, and save as {kind} UTF-8.") from None
    except OSError as error:
        raise RegraftError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Return a JSON object that regraft wrote, unless its format is newer than `newest`."""
    try:
        content = json.loads(read_text(path, CONFIG_BYTES, "JSON"))
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    check_format(content.get("format") if isinstance(content, dict) else None, newest, path)
    return content


def check_format(found: object, newest: int, path: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise RegraftError(f"{path} states no regraft format. Check that it is the file that you meant.")
    if found > newest:
        raise RegraftError(f"{path} has format {found}, and this release reads up to {newest}. Upgrade regraft.")
