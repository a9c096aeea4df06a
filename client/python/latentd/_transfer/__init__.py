"""Importing other tools' caches, and exporting datasets."""

from latentd._transfer.exporting import export
from latentd._transfer.importing import import_path

__all__ = ["export", "import_path"]
