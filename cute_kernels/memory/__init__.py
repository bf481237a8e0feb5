"""Shared-memory layouts, pipelines, and the warps that load a and b."""
