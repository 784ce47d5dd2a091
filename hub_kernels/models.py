"""Stands in for `hub_kernels.models` in a checkout, where that package is the folder `models/` at the root.

A wheel has the folder beside this file, and Python then takes the folder.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from models import *  # noqa: F403
else:
    _spec = spec_from_file_location(__name__, Path(__file__).parents[1] / "models" / "__init__.py")
    sys.modules[__name__] = _package = module_from_spec(_spec)
    _spec.loader.exec_module(_package)
