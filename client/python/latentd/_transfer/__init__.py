"""Importing other tools' caches, and exporting datasets. Each format has a module, which loads its
libraries only when it reads a file."""

from latentd._transfer.exporting import export
from latentd._transfer.importing import import_path

__all__ = ["export", "import_path"]
