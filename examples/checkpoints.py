"""Keeps a run from writing over other work, and finds the checkpoint that it may go on from."""

import json
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import TrainingArguments

HEAD_FILE = "head.safetensors"
LABELS_FILE = "labels.json"
RUN_FILE = "hub_kernels_run.json"  # what a resumed run must repeat
_STATE = "trainer_state.json"
_MODEL_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "*.bin", "README.md", LABELS_FILE),
    *("config.json", "adapter_config.json", "generation_config.json", "*processor_config.json"),
    *("tokenizer*", "*chat_template*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "bpe.codes"),
)


def model_files(folder: Path) -> list[str]:
    """The names in a folder that saving a model there may replace."""
    return sorted({path.name for pattern in _MODEL_FILES for path in folder.glob(pattern)})


def find(args: TrainingArguments, resume: bool, family: str) -> str | None:
    """The checkpoint to go on from, if any. Raises ValueError if the run would replace what is not its own."""
    folder = Path(str(args.output_dir))
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise ValueError(f"expected a folder as --output-dir, got the file {file}; choose another")
    own = [path for path in folder.glob("checkpoint-*") if re.fullmatch("checkpoint-[0-9]+", path.name)]
    own.sort(key=lambda path: -int(path.name.removeprefix("checkpoint-")))
    newest = next((path for path in own if not _damage(path)), None)

    chosen = newest if resume else None
    if args.resume_from_checkpoint:
        chosen = Path(args.resume_from_checkpoint)
        if damage := _damage(chosen):
            raise ValueError(f"expected a checkpoint's folder, but {damage}; choose another checkpoint")
    in_place = chosen is not None and newest is not None and chosen.samefile(newest)
    if newest and not in_place:
        advice = f"pass only --resume to go on from {newest.name}, or choose another"
        raise ValueError(f"expected a new --output-dir, but {folder} holds an earlier run; {advice}")
    if own and not in_place and not (resume and chosen is None):
        advice = "pass only --resume to start it again, or choose another"
        raise ValueError(f"expected a new --output-dir, but {folder} holds an earlier run that was cut short; {advice}")
    is_ours = in_place and any((folder / name).is_file() for name in (RUN_FILE, "training_args.bin"))
    if (taken := model_files(folder)) and not is_ours:
        raise ValueError(
            f"expected a new --output-dir, but {folder} holds an earlier run or files that this one would replace "
            f"({', '.join(taken[:5])}); choose another"
        )
    if chosen is None:
        return None
    if in_place and chosen != own[0] and args.should_save:
        print(f"Going on from {chosen}, because {_damage(own[0])}.")
    _check_progress(chosen, args, family)
    return str(chosen)


def differences(folder: str, settings: dict[str, Any]) -> dict[str, Any]:
    """What the run that saved a folder had in place of these settings."""
    earlier = _record_in(Path(folder)).get("settings", {})
    return {name: earlier[name] for name, value in settings.items() if earlier.get(name, value) != value}


def write_record(folder: Path, settings: dict[str, Any], step: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{RUN_FILE}"
    partial.write_text(json.dumps({"format_version": 1, "step": step, "settings": settings}, indent=2))
    partial.replace(folder / RUN_FILE)


def _record_in(folder: Path) -> dict[str, Any]:
    return json.loads((folder / RUN_FILE).read_bytes()) if (folder / RUN_FILE).is_file() else {}


def _check_progress(checkpoint: Path, args: TrainingArguments, family: str) -> None:
    if (found := _family_of(checkpoint)) != family:
        raise ValueError(
            f"expected a checkpoint of finetune_{family}.py, but {checkpoint} is of finetune_{found}.py; "
            "go on with that script, or start a new run in another --output-dir"
        )
    if 0 < args.max_steps <= json.loads((checkpoint / _STATE).read_bytes())["global_step"]:
        print(f"{checkpoint} has reached --max-steps. Raise that to train on.")  # The Trainer would take one step more.
        sys.exit(0)
    if 0 < args.max_steps < (finished := _record_in(Path(str(args.output_dir))).get("step", 0)):
        raise ValueError(
            f"expected --max-steps of at least {finished}, which the model in {args.output_dir} has taken, "
            f"got {args.max_steps}; raise it, or choose another --output-dir"
        )


def _damage(checkpoint: Path) -> str | None:
    """Why a checkpoint is not whole. A crash or a full disk can leave any of its files missing or cut short."""
    path = checkpoint / _STATE
    try:
        int(json.loads(path.read_bytes())["global_step"])
        for path in sorted(checkpoint.iterdir()):
            if path.suffix == ".safetensors":
                safe_open(path, "pt")
            elif path.suffix in (".pt", ".pth"):
                zipfile.ZipFile(path).close()
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
    except (OSError, ValueError, KeyError, TypeError, SafetensorError, zipfile.BadZipFile) as error:
        return f"{path} can't be read ({error})"
    return None if any(checkpoint.glob("*model*.safetensors")) else f"{checkpoint} has no weights"


def _family_of(checkpoint: Path) -> str:
    """Which example saves such a checkpoint."""
    if (checkpoint / HEAD_FILE).is_file():
        return "xmc"
    if (checkpoint / "adapter_config.json").is_file():
        return "moe"
    try:
        kind: str = json.loads((checkpoint / "config.json").read_bytes())["model_type"]
    except (OSError, KeyError) as error:
        raise ValueError(f"expected a model in {checkpoint}, but its config.json can't be read ({error})") from None
    return kind if kind in ("mra", "mamba3") else "moe"
