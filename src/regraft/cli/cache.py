"""The `cache` command."""

from typing import Annotated

from typer import Option

from regraft.cli.output import show


def cache(clear: Annotated[bool, Option("--clear", help="Empty the cache. Nothing is lost but time.")] = False) -> None:
    """Show where regraft keeps the work that it can reuse, and how much space that takes."""
    from regraft.core.cache import KEPT_BYTES, cache_folder, cached_bytes, clear_cache

    if clear:
        clear_cache()
    held = cached_bytes() / 1e9
    show(f"{cache_folder()} holds {held:.2f} GB. Above {KEPT_BYTES / 1e9:.0f} GB, old entries are dropped.")
