"""The cache folder, and a digest of the sources that cached files depend on. No DSL import."""

import hashlib
import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory


@cache
def _temporary() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="hybrid-")


def folder() -> Path:
    """A user with no home gets a private folder that lasts as long as the process.

    Entries hold code, so a shared folder with a predictable name would not be safe.
    """
    try:
        return Path(os.environ.get("HYBRID_CACHE_DIR") or "~/.cache/hybrid").expanduser()
    except RuntimeError:
        return Path(_temporary().name)


@cache
def sources() -> str:
    """A digest of this package's source."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
