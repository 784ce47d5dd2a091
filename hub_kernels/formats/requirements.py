"""The Python packages that a build needs: as pip names them, and as they are imported."""

from .variants import Build
from .versions import show

# The names on Hugging Face's closed list that are not both a distribution's and a module's.
_LISTED = {
    "nvidia-cutlass-dsl": ("nvidia-cutlass-dsl", "cutlass"),
    "onednn": ("onednn-devel", None),
    "tvm-ffi": ("apache-tvm-ffi", "tvm_ffi"),
}


def package_and_module(dependency: str) -> tuple[str, str | None]:
    """For an entry of `python-depends`. A package without Python code has no module."""
    return _LISTED.get(dependency, (dependency, dependency.replace("-", "_")))


def requirements(build: Build) -> list[str]:
    """A wheel's `Requires-Dist`."""
    from importlib.metadata import packages_distributions

    torch = show(build.variant.torch)
    found = [{"torch": f"torch=={torch}.*", "stable": f"torch>={torch}", "noarch": "torch"}[build.variant.kind]]
    providers = packages_distributions() if set(build.python_depends) - set(_LISTED) else {}
    for dependency in build.python_depends:
        package = package_and_module(dependency)[0]
        # An entry may be a module's name, such as `yaml`, which on an index is somebody else's.
        found.append(package if dependency in _LISTED else providers.get(dependency, [package])[0])
    return found
