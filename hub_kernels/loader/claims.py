"""Which Hub ids are ours to load, when another loader could load them too."""

from contextlib import suppress

from .. import locks, settings
from ..errors import KernelError
from ..formats.lockfile import read_lock
from ..machine import this_machine
from ..sources.shelf import REPO
from .candidates import CachedBuilds
from .request import canonical, has_stand_in, is_among, make_request


def is_claimed(name: str, *, version: int | None, revision: str | None, device: str, trust_remote_code: bool) -> bool:
    """Whether it has a stand-in, is locked or among the sources, or the cache has a build. It makes no request."""
    if not REPO.fullmatch(repo := canonical(name)):
        return False
    lock = settings.lock_file()
    if has_stand_in(repo) or is_among(repo, settings.sources()) or (lock and repo in read_lock(lock)):
        return True
    with locks.working(), suppress(KernelError):  # The other loader knows more kinds of devices.
        machine = this_machine(device)
        request = make_request(name, machine, version=version, revision=revision, trust_remote_code=trust_remote_code)
        return not settings.disabled() and any(not one.refusal for one in CachedBuilds(request).first_choices())
    return False
