"""Single files from the Hugging Face Hub, through its client's cache."""

import contextlib
import os
import time
from pathlib import Path

from riffle.errors import RefusedError
from riffle.storage.cache_folder import cache_folder, can_write
from riffle.storage.claims import Claim, pause
from riffle.storage.identity import hash_value

_LOCAL_COPY = 'give a local copy, in the profile or as "path" in the lock file'


def cached(repository: str, file: str, revision: str | None) -> Path | bool:
    """The file, or else whether it may exist. Makes no request."""
    import huggingface_hub

    with contextlib.suppress(ValueError):
        found = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        if found is None and (spare := _spare_cache()):
            found = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision, cache_dir=spare)
        return Path(found) if isinstance(found, str) else found is None
    return True


def download(repository: str, file: str, revision: str | None) -> Path | None:
    """None if the repository has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    if spare := _spare_cache():
        os.environ.setdefault("HF_XET_CACHE", str(spare / ".xet"))  # Its downloader writes under HF_HOME too.
    # The client's own file locks may exclude nobody, and then ranks would write to one partial file.
    claim, started = Claim(cache_folder("downloads"), hash_value([repository, file])), time.monotonic()
    while claim.poll() != "ours":
        pause(time.monotonic() - started)
    with claim:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision, cache_dir=spare))
        except Exception as error:  # The client raises many types, some from its HTTP library.
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            raise RefusedError(_explain(error, repository, file, revision)) from error


def _spare_cache() -> Path | None:
    """A folder of riffle's, if the client's own cache cannot be written."""
    from huggingface_hub import constants

    usual = Path(constants.HF_HUB_CACHE)
    has_no_home = usual.parts[:1] == ("~",)
    return cache_folder("hub") if has_no_home or not can_write(usual) else None


def commit_of(path: Path, file: str) -> str:
    """The cache keeps each file under a folder named for its commit."""
    return path.parents[file.count("/")].name


def _explain(error: Exception, repository: str, file: str, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"The model {repository!r} is gated. Accept its terms at https://huggingface.co/{repository} and run "
            f"`hf auth login`, or {_LOCAL_COPY}."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"The model {repository!r} is not a local path, and the Hugging Face Hub does not show it. "
            "Check the name, and run `hf auth login` if it is private."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The model {repository!r} has no revision {revision}. Pin it anew with `riffle models pull --update`."
    cause = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".:")
    return (
        f"The model {repository!r} is not a local path, and its {file} is not in the cache and could not be "
        f"downloaded from the Hugging Face Hub ({cause}). Check the name, then run `riffle models pull` where there "
        f"is a connection, with the same HF_HOME; or {_LOCAL_COPY}."
    )
