"""Fetch a model's config.json from the Hugging Face hub."""

import re
from pathlib import Path

from placesim.errors import PlacesimError, missing_extra

PREFIX = "hf:"
CONFIG_FILE = "config.json"
_REPOSITORY = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CAUSES = {
    "GatedRepoError": "the model is gated. Accept its licence on the hub, and run `hf auth login`",
    "RepositoryNotFoundError": "the hub has no such model, or it is private",
    "RemoteEntryNotFoundError": f"the model has no {CONFIG_FILE}",
    "HFValidationError": "that is no name of a model on the hub",
}


def download_config(name: str) -> Path:
    """Return the config of 'hf:ORG/NAME' in the hub's own cache, which is filled if need be."""
    if not _REPOSITORY.fullmatch(repository := name.removeprefix(PREFIX)):
        raise PlacesimError(f"write it as {PREFIX}ORG/NAME")
    try:
        import huggingface_hub as hub
    except ImportError:
        raise missing_extra("reading from the hub", "hub") from None
    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, CONFIG_FILE), str):
            return Path(cached)
        # This asks once, where a download would try a hub that is down for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, CONFIG_FILE))
        return Path(hub.hf_hub_download(repository, CONFIG_FILE))
    except Exception as error:  # Releases of the client raise the errors of other HTTP libraries.
        status = getattr(getattr(error, "response", None), "status_code", None)
        other = f"the hub answers with status {status}" if status else "the hub cannot be reached"
        cause = _CAUSES.get(type(error).__name__, other)
        raise PlacesimError(f"{cause}. You can also give the path of its {CONFIG_FILE}") from None
