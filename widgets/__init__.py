"""The notebook explorer, installed as ``ttcov_nb.widgets``."""

from .explorer import Explorer

__all__ = ["Explorer"]
