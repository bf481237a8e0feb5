"""Benchmarks of hybrid beside its peers. See ``python -m bench --help``."""
