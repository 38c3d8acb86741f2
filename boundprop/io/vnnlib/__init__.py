"""VNN-LIB, the format in which verifiers exchange problems."""

from boundprop.io.vnnlib.query import EmptyQuery, Query, read_vnnlib

__all__ = ["EmptyQuery", "Query", "read_vnnlib"]
