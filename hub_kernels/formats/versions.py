"""Version numbers as tuples, which spares a warm load the import of `packaging`."""

import re
from collections.abc import Callable

from ..errors import KernelError

Version = tuple[int, ...]


def parse_version(text: str) -> Version:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", text):
        raise KernelError(f"expected a version made of numbers, such as 1.2, got {text!r}")
    return tuple(map(int, text.split(".")))


def parse_release(text: str) -> Version:
    """A kernel's version: always three numbers."""
    version = parse_version(text)
    if len(version) > 3:
        raise KernelError(f"expected a version such as 1.2.0, got {text!r}")
    return version + (0,) * (3 - len(version))


def show(version: Version) -> str:
    return ".".join(map(str, version))


def matcher(wanted: int | str | None) -> Callable[[Version], bool]:
    """The test for a `version=` argument: 1 and "1.2" are prefixes, and ">=1.2,<2" is a range."""
    if wanted is None:
        return lambda version: True
    if isinstance(wanted, bool) or not isinstance(wanted, int | str):
        raise KernelError(f'expected a version such as 1 or ">=1.2,<2", got {wanted!r}')
    text = str(wanted).strip()
    if re.fullmatch(r"v?[0-9.]+", text):
        prefix = parse_version(text.removeprefix("v"))
        return lambda version: version[: len(prefix)] == prefix

    from functools import cache

    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        specifiers = SpecifierSet(text)
    except InvalidSpecifier as error:
        raise KernelError(f'expected a version such as 1 or ">=1.2,<2", got {wanted!r}') from error
    return cache(lambda version: specifiers.contains(show(version)))
