"""Fetching files from the Hugging Face Hub, through its local cache."""

import os
from contextlib import suppress
from pathlib import Path

from lakemill.errors import LakemillError


class HubError(LakemillError):
    """The Hub did not give a file. The message is only the cause: the caller knows the setting and the remedy."""


class UnknownRepository(HubError):
    """The name is no repository that this user can read: it is misspelt, private or gated."""


def fetch(
    repository: str, name: str, *, revision: str | None = None, cache_first: bool = False, optional: bool = False
) -> Path | None:
    """Download a file into the cache and return its path there, or None if the repository has no such file.

    Without a `revision`, the Hub is asked for its newest. With `cache_first`, it is asked only about files that the
    cache knows nothing of, so that later calls need no network and give the same answer. Under HF_HUB_OFFLINE, an
    `optional` file that the cache lacks counts as absent, as it does for `transformers`.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the library is imported
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    try:
        if cache_first and (cached := try_to_load_from_cache(repository, name, revision=revision)):
            return Path(cached) if isinstance(cached, str) else None  # the cache also remembers a file's absence
        if optional and constants.HF_HUB_OFFLINE:
            return None
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # those of the library, of its HTTP client and of the disk share no base
        if (
            optional
            and isinstance(cause := error.__cause__, errors.HfHubHTTPError)
            and cause.response.status_code == 404
        ):
            _note_absence(repository, name, revision)  # a mirror says so without the Hub's own header
            return None
        unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        raise (UnknownRepository if unknown else HubError)(str(error).strip().partition("\n")[0]) from error


def _note_absence(repository: str, name: str, commit: str | None) -> None:
    """Make the cache remember that a commit lacks a file, as the library does when the Hub itself says so."""
    from huggingface_hub import constants

    if commit:
        folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", ".no_exist", commit)
        with suppress(OSError):  # the cache may be read-only
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
