"""The commands of ``python -m hybrid``, one in each file."""
