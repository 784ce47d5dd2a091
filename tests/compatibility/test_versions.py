"""A version of a kernel names one source."""

import tomllib

from hub_kernels.build import workspace
from hub_kernels.formats.versions import parse_release

from .release import run

HASHES = """
from hub_kernels.build import workspace
for name in workspace.members():
    print(name, *map(workspace.member(name).hash, ("cpu", "cuda", "universal")))
"""


def test_a_changed_kernel_has_a_new_minor_version(released):
    members = tomllib.loads((released / "build.toml").read_text())["workspace"]["members"]
    hashes = {name: rest for name, *rest in map(str.split, run(released, "-c", HASHES, cwd=released).splitlines())}
    assert hashes.keys() == members.keys() and len(members) == 5
    for name, member in members.items():
        source, was = workspace.member(name), parse_release(member["version"])
        assert source.version[0] == was[0], f"projects that are locked to {name} {member['version']} would stop"
        unchanged = [source.hash(backend) for backend in ("cpu", "cuda", "universal")] == hashes[name]
        assert unchanged or source.version[1] > was[1], f"{name} has changed: raise its minor version in build.toml"
