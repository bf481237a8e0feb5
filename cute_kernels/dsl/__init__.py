"""Thin layers over the CuTe DSL: run-time control flow and inline PTX."""
