"""The cache folder, and a digest of the sources that cached files depend on. No DSL import."""

import hashlib
import os
from functools import cache
from pathlib import Path


def folder() -> Path:
    return Path(os.environ.get("HYBRID_CACHE_DIR") or "~/.cache/hybrid").expanduser()


@cache
def sources() -> str:
    """A digest of this package's source."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
