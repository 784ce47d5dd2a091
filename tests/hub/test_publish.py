"""`publish`, through the real client, to a Hub on loopback."""

import json

import pytest

from hub_kernels import KernelError, get_kernel

from .fixtures import CUDA_VARIANT, cli, cli_json, python_wheel, replace_in, write, write_kernel
from .test_loader import CPU_VARIANT

REPO = "acme/tiny"


def publish(folder, *options):
    return cli_json("publish", folder, "--repo", REPO, *options)


def branch(hub, name="v1"):
    return hub.repos["kernel", REPO].files(name)


def commits(hub):
    return [path for method, path in hub.requests if "/commit/v" in path]


def test_one_commit_holds_everything(hub, dist):
    report = publish(dist)
    files = branch(hub)
    assert len(commits(hub)) == 1 and report["commit"] == hub.repos["kernel", REPO].resolve("v1")
    assert report["added"] == sorted(file.name for file in dist.iterdir()) and not report["notes"]
    assert {"/".join(path.split("/")[:2]) for path in files} == {
        "README.md",
        "hub-kernels.json",
        f"build/{CPU_VARIANT}",
        "build/torch-universal",
        "source/hub_kernels_tiny_source-1.0.0.zip",
        f"wheels/{report['added'][0]}",
    }
    assert f'get_kernel("{REPO}", version=1' in files["README.md"].decode()


def test_main_shows_the_newest_card_until_it_is_edited(hub, tmp_path):
    def card_after(version):
        python_wheel(tmp_path / version, "torch-cpu", version=version)
        publish(tmp_path / version)
        return branch(hub, "main")["README.md"].decode()

    assert "| 1.0.0 |" in card_after("1.0.0")
    newest = card_after("2.0.0")
    assert "version=2" in newest and card_after("1.1.0") == newest
    edited = newest.replace("A PyTorch kernel", "My kernel")
    hub.repos["kernel", REPO].commit("main", {"README.md": edited.encode()})
    assert card_after("2.1.0") == edited


def test_a_published_file_never_changes(hub, tiny, dist):
    publish(dist)
    assert publish(dist)["added"] == []
    replace_in(tiny.parent / "common/value.h", "7", "8")
    cli("build", tiny, "--out", dist)
    with pytest.raises(KernelError, match="never changes"):
        publish(dist)
    assert len(commits(hub)) == 1


def test_a_new_version_replaces_the_variant_folder_and_keeps_the_wheels(hub, tiny, dist):
    publish(dist)
    replace_in(tiny.parent / "common/value.h", "7", "8")
    cli("build", tiny, "--out", "next", "--version", "1.1.0")
    publish("next")
    assert len([path for path in branch(hub) if path.endswith(".so")]) == 1
    values = [get_kernel(REPO, version=version, trust_remote_code=True).value() for version in (1, "1.0")]
    assert values == [8, 7]


def test_archs_can_be_added_and_the_variant_folder_gets_the_widest(hub, tmp_path):
    def add(archs):
        python_wheel(tmp_path / archs, CUDA_VARIANT, archs=archs)
        notes = publish(tmp_path / archs)["notes"]
        held = json.loads(branch(hub)[f"build/{CUDA_VARIANT}/metadata.json"])["hub-kernels"]["archs"]
        return held, any("--combined" in note for note in notes)

    assert add("9.0a") == (["9.0a"], False)
    assert add("8.0+PTX") == (["9.0a"], True)
    assert add("8.0+PTX 9.0a") == (["8.0+PTX", "9.0a"], False)
    assert len([path for path in branch(hub) if path.startswith("wheels/")]) == 3


def test_an_added_arch_must_be_from_the_same_sources(hub, tmp_path):
    python_wheel(tmp_path / "first", CUDA_VARIANT, archs="9.0a", source_hash="one")
    python_wheel(tmp_path / "later", CUDA_VARIANT, archs="8.0", source_hash="another")
    publish("first")
    with pytest.raises(KernelError, match=r"sm80-1\.0\.0.* is from other sources than .*sm90a"):
        publish("later")
    assert len(commits(hub)) == 1


def test_a_branch_that_moves_meanwhile_loses_nothing(hub, dist):
    def interfere():
        hub.before_commit = None
        hub.repos["kernel", REPO].commit("v1", {"other.txt": b"from another job"})

    hub.before_commit = interfere
    publish(dist)
    assert {"other.txt", "hub-kernels.json"} <= branch(hub).keys() and len(commits(hub)) == 2


def test_a_model_repo_serves_where_kernel_repos_are_not_approved(hub, dist):
    hub.approves_kernel_repos = False
    with pytest.raises(KernelError, match="--repo-type model"):
        publish(dist)
    publish(dist, "--repo-type", "model")
    assert get_kernel(REPO, trust_remote_code=True).value() == 7


def test_a_private_repo_needs_the_token_which_is_never_shown(hub, dist, restart, monkeypatch, capfd, caplog):
    caplog.set_level("DEBUG", "huggingface_hub")
    shown = [cli("publish", dist, "--repo", REPO, "--private")]
    for token in ("", "hf_wrong", f"{hub.TOKEN}é"):
        monkeypatch.setenv("HF_TOKEN", token)
        restart()
        with pytest.raises(KernelError, match=r"HF_TOKEN|cannot read") as caught:
            get_kernel(REPO, trust_remote_code=True)
        shown.append(str(caught.value))
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    restart()
    assert get_kernel(REPO, trust_remote_code=True).value() == 7
    assert hub.TOKEN not in "".join([*shown, *capfd.readouterr(), caplog.text])


def test_private_never_publishes_to_a_public_repo(hub, dist):
    hub.create(REPO)
    with pytest.raises(KernelError, match="is public"):
        publish(dist, "--private")
    assert not commits(hub)


def test_one_repo_holds_one_kernel(hub, dist, tmp_path):
    cli("build", write_kernel(tmp_path / "more", "other"), "--out", dist)
    with pytest.raises(KernelError, match=r"holds other 1, tiny 1\. Choose with --kernel"):
        publish(dist)
    publish(dist, "--kernel", "tiny")
    with pytest.raises(KernelError, match="holds the kernel tiny, not other"):
        publish(dist, "--kernel", "other")


def test_a_bad_folder_is_refused_before_any_request(hub, tiny, dist, tmp_path):
    (wheel,) = dist.glob("*.whl")
    renamed = wheel.rename(dist / wheel.name.replace("1.0.0", "1.1.0"))
    with pytest.raises(KernelError, match="was renamed"):
        publish(dist)

    write(tiny.parent / "common/value.h", "#define VALUE 8\n")
    cli("build", tiny, "--out", dist)
    renamed.replace(wheel)
    with pytest.raises(KernelError, match="not from the source archive"):
        publish(dist)
    assert not hub.requests
