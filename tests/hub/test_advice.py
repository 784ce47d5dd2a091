"""What the commands say after a newcomer's slips."""

import pytest
from typer.testing import CliRunner

from hub_kernels import KernelError
from hub_kernels.cli import app

from .fixtures import cli


def test_install_says_why_a_source_was_passed_over(shipped):
    result = CliRunner().invoke(app, ["install", "tiny", "--source", "whels", "--json"], catch_exceptions=False)
    assert '"origin": "jit"' in result.stdout
    assert "refused whels: the folder does not exist" in result.stderr


def test_an_upgrade_that_found_nothing_says_so(dist):
    def notes(*options):
        return CliRunner().invoke(app, ["install", "tiny", *options], catch_exceptions=False).stderr

    assert "refused" not in notes("--source", str(dist))
    assert "refused" not in notes("--source", "whels")  # The cache has it, so no source is asked.
    assert "refused whels" in notes("--source", "whels", "--upgrade")


def test_a_folder_given_as_a_name(dist):
    with pytest.raises(KernelError, match=r"write \./dist"):
        cli("install", "dist")
    for command in ("verify", "doctor"):
        assert "write ./dist" in cli(command, "dist", status=1)
        assert "write ./" not in cli(command, "absent", status=1)
        assert "write ./" not in cli(command, "./dist")


@pytest.mark.parametrize("command", [["index"], ["publish", "--repo", "acme/tiny"]], ids=lambda words: words[0])
def test_the_source_given_in_place_of_its_wheels(tiny, hub, command):
    with pytest.raises(KernelError, match=f"got the source folder .*`hub-kernels build {tiny} --out dist`"):
        cli(*command, tiny)
    assert not hub.requests
