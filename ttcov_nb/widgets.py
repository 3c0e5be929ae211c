"""``ttcov_nb.widgets`` in a source tree, where its modules are in the sibling directory ``widgets/``.

A wheel holds that directory as a subpackage instead of this module.
"""

from pathlib import Path

# A module that has `__path__` is a package, and its submodules are imported from those directories.
__path__ = [str(Path(__file__).resolve().parent.parent / "widgets")]

from ttcov_nb.widgets.explorer import Explorer

__all__ = ["Explorer"]
