"""Persistent tile schedulers: a work source yields indices, and a map turns them into tiles."""
