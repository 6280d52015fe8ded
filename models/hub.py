"""Fetching a model from Hugging Face, whose client is imported only when it is needed."""

import contextlib
from pathlib import Path
from typing import Any

from . import sentence_files
from .errors import InputError


def refuse_adapter(name: str, folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{name} holds a PEFT adapter such as LoRA, which is not applied; merge it into its "
            "model with peft's merge_and_unload, and save that with save_pretrained"
        )


def knows_steps(source: str, folder: Path) -> bool:
    """Whether it is known if a Hub model has a modules.json. transformers never asks for one."""
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    name, _, revision = source.partition("@")
    where: Any = {"filename": sentence_files.STEPS_FILE, "revision": revision or None}
    if (folder / where["filename"]).exists() or huggingface_hub.try_to_load_from_cache(
        name, **where
    ):
        return True
    try:
        huggingface_hub.hf_hub_download(name, **where)
    except HfHubHTTPError:  # it has none, which the cache notes for use offline
        pass
    except LocalEntryNotFoundError:
        return False
    return True


def download(source: str, files: list[str]) -> Path:
    """The cache's folder for `name` or `name@revision`, with one file or those of some patterns."""
    import huggingface_hub

    name, _, revision = source.partition("@")
    try:
        if len(files) == 1:
            path = huggingface_hub.hf_hub_download(name, files[0], revision=revision or None)
            return Path(path).parent
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision or None, allow_patterns=files)
        )
    except Exception as error:  # the classes depend on the hub's version and its HTTP library
        cause = _refusal(error, name, revision)
        raise InputError(f"{source} is no folder, and {cause}") from None


def _refusal(error: Exception, name: str, revision: str) -> str:
    import huggingface_hub
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    # With nothing in the cache, the hub's client wraps some answers in its error for being offline.
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated: accept its terms at huggingface.co/{name}, and {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the model has no revision {revision!r} on Hugging Face"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        with contextlib.suppress(errors.EntryNotFoundError):
            found = huggingface_hub.hf_hub_download(
                name, "adapter_config.json", revision=revision or None
            )
            refuse_adapter(name, Path(found).parent)
        return "Hugging Face has no model in transformers' format under that name (no config.json)"
    if getattr(response, "status_code", None) in (401, 403, 404):
        return (
            f"Hugging Face shows no such model; check the spelling or, if it is private, {log_in}"
        )
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "Hugging Face cannot be reached (or HF_HUB_OFFLINE is set), and it is not cached"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"Hugging Face did not give it: {cause}"
