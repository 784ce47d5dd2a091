"""Finds and loads the model that a user names. A fault of the user's is a `ValueError` that says what to do."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM

import_module("hub_kernels.models.mamba3")  # which registers it with the Auto classes

_T = TypeVar("_T")
_HUB_TIMEOUT = 5  # seconds


class HubUnreachable(Exception):
    """The model is not on this machine, and the Hub can't be asked for it."""


def find(name: str, read: Callable[..., _T]) -> _T:
    """Call `read` like `from_pretrained`: on a folder, else on the cache without a request, else on the Hub."""

    def attempt(source: str, *, local_files_only: bool) -> _T:
        try:
            return read(source, local_files_only=local_files_only, trust_remote_code=False)
        except SafetensorError as error:
            raise ValueError(f"the weights of {name} are damaged ({error}); save or download them again") from None

    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if not (folder / "config.json").is_file():
            raise ValueError(f"expected a folder written by save_pretrained, but {name} has no config.json")
        return attempt(str(folder), local_files_only=True)
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        raise ValueError(f"expected --model as a folder or a Hub id such as org/name, got {name!r}") from None
    try:
        return attempt(name, local_files_only=True)
    except OSError:  # not in the cache, or only in part
        _ask_hub(name)
    return attempt(name, local_files_only=False)


def load_causal_model(source: str, dtype: torch.dtype, **options: Any) -> Any:
    """A model of another kind is refused before its weights are downloaded."""
    check_generates(source, AutoConfig.from_pretrained(source, **options))
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)


def check_generates(name: str, config: Any) -> None:
    if type(config) not in AutoModelForCausalLM._model_mapping:
        raise ValueError(f"expected a model that generates text, but {name} is a {config.model_type}; choose another")


def _ask_hub(name: str) -> None:
    """One short request, because a download retries for minutes before it gives up."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=_HUB_TIMEOUT)
    except errors.GatedRepoError:
        raise ValueError(f"{name} is gated; ask for access on its Hub page, then run `hf auth login`") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status >= 500 or status == 429:
            raise HubUnreachable(f"the Hub answered with status {status}") from error
        raise ValueError(
            f"{name} is neither a folder nor a model that you can read on the Hub (status {status}); "
            "check the spelling, and run `hf auth login` if it is private"
        ) from None
    except errors.OfflineModeIsEnabled as error:
        raise HubUnreachable("HF_HUB_OFFLINE is set") from error
    except Exception as error:  # the types depend on which HTTP library this huggingface_hub uses
        raise HubUnreachable(f"the Hub can't be reached ({error})") from error
