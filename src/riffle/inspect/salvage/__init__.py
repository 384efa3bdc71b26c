"""Diagnose a damaged Parquet file, and copy what can be read."""

from riffle.inspect.salvage.recover import salvage

__all__ = ["salvage"]
