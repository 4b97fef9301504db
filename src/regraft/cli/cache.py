from typing import Annotated

from typer import Option

from regraft.cli.output import show


def cache(clear: Annotated[bool, Option("--clear", help="Delete all that it holds.")] = False) -> None:
    """Show the place and size of the cache of decoded images and features."""
    from regraft.base.cache import KEPT_BYTES, cache_folder, cached_bytes, clear_cache

    if clear:
        clear_cache()
    held, kept = cached_bytes() / 1e9, KEPT_BYTES / 1e9
    show(f"{cache_folder()} holds {held:.2f} GB. Above {kept:.0f} GB, old entries are dropped.")
