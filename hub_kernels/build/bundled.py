"""Where the sources that ship with hub-kernels lie."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the workspace inside the package. In a checkout, it is the checkout.
ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent
# This folder holds the op runtime, a subpackage for any kernel's package that imports it.
SHARED_PYTHON = ROOT / "kernels_src/common/python"
RUNTIME = "_runtime"
