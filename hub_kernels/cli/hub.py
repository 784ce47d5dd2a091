"""`hub-kernels publish` and `index`."""

from pathlib import Path
from typing import Annotated

import typer

from .common import Json, print_json

Folder = Annotated[Path, typer.Argument(help="The folder that `hub-kernels build` wrote.")]


def publish(
    folder: Folder,
    repo: Annotated[str, typer.Option(help="As in org/name. It is created if it does not exist.")],
    repo_type: Annotated[str, typer.Option(help="kernel, or model if the Hub has not approved you.")] = "kernel",
    private: Annotated[bool, typer.Option("--private", help="Publish only to a private repo.")] = False,
    kernel: Annotated[str | None, typer.Option(help="Which kernel, if the folder holds several.")] = None,
    as_json: Json = False,
) -> None:
    """Publish wheels and their source to a Hub repo, in one commit on its version branch."""
    from ..sources import HUB_SCHEME
    from ..sources.publish import publish as publish_release

    done = publish_release(folder, repo.removeprefix(HUB_SCHEME), repo_type=repo_type, private=private, kernel=kernel)
    if as_json:
        print_json(done._asdict())
        return
    print(
        f"{'Published to' if done.added else 'Nothing new for'} {done.repo}, branch {done.branch}, commit {done.commit}"
    )
    for line in [*(f"  {filename}" for filename in done.added), *(f"note: {note}" for note in done.notes)]:
        print(line)


def index(folder: Folder, as_json: Json = False) -> None:
    """Write a static package index into FOLDER/simple, for hub-kernels and for pip."""
    from ..sources.static_index import write_index

    projects = write_index(folder)
    with_wheels = [name for name, files in projects.items() if files[0].endswith(".whl")]
    commands = [f"pip install --index-url URL/simple/ {name}" for name in with_wheels]
    if as_json:
        print_json({"index": folder / "simple", "projects": projects, "pip": commands})
    else:
        print(f"Indexed {sum(map(len, projects.values()))} files. Serve {folder}, and use its /simple/ as a source.")
        if commands:
            print("Or, with its address as URL and torch installed:", *commands, sep="\n  ")
