"""Fetch a model's config.json from the Hugging Face hub."""

import logging
import re
from pathlib import Path

from placesim.errors import PlacesimError, missing_extra

PREFIX = "hf:"
CONFIG_FILE = "config.json"


def download_config(name: str) -> Path:
    """Return the config of 'hf:ORG/NAME' in the hub's own cache. Nothing else is downloaded."""
    if not re.fullmatch(
        r"(?:\w[\w.-]*/)?\w[\w.-]*", repository := name.removeprefix(PREFIX), re.ASCII
    ):
        raise PlacesimError(f"write it as {PREFIX}ORG/NAME")
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise missing_extra("reading from the hub", "hub") from None
    # The client logs each failed attempt, and one message has to do.
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        return Path(hf_hub_download(repository, CONFIG_FILE))
    except errors.GatedRepoError:
        cause = "the model is gated. Accept its licence on the hub, and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such model, or it is private and you are not logged in"
    except errors.LocalEntryNotFoundError:
        cause = "the hub cannot be reached, or refuses, and its cache has no copy"
    except errors.EntryNotFoundError:
        cause = f"the model has no {CONFIG_FILE}"
    except Exception as error:  # The client's releases use different HTTP libraries.
        cause = f"the hub cannot be reached, or refuses ({type(error).__name__})"
    finally:
        logger.setLevel(level)
    raise PlacesimError(f"{cause}. You can also give the path of its {CONFIG_FILE}")
