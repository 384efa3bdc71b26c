"""Single files from the Hugging Face Hub, in the cache that its client and transformers use.

The client guards that cache with file locks, which a dead node may hold for ever. So it downloads into a folder of this
process's own, and the file is then renamed to its place.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from riffle.annotators.models.asking import ask, cause_of, http_status, is_unreachable
from riffle.errors import RefusedError
from riffle.storage.atomic import replace_file, temporary_folder
from riffle.storage.cache_folder import cache_folder, can_write
from riffle.storage.claims import Claim
from riffle.storage.foreign_locks import locks_that_may_fail
from riffle.storage.identity import hash_value

_LOCAL_COPY = 'give a local copy, in the profile or as "path" in the lock file'
_CLAIMS = ".locks"  # The client's tools take any other folder there for a damaged repository.
_LISTING_SECONDS = 30
_PLAIN_NAME = re.compile(r"[\w-]+")


class UnreachableError(RefusedError):
    """There is no connection to the Hub, as opposed to an error that it gave."""


def cached(repository: str, file: str, revision: str | None) -> Path | bool:
    """The file, or else whether it may exist. Makes no request."""
    import huggingface_hub

    with contextlib.suppress(ValueError):
        for cache in _caches():
            found = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision, cache_dir=cache)
            if found is not None:
                return Path(found) if isinstance(found, str) else False
    listing = _listing(repository, revision)
    return listing is None or file in listing


def seems_whole(repository: str, revision: str | None) -> bool:
    """Whether a client that kept no listing has fetched all of it. No loader asks for the file that shows it."""
    return _listing(repository, revision) is None and isinstance(cached(repository, ".gitattributes", revision), Path)


def _listing(repository: str, revision: str | None) -> set[str] | None:
    """The names of all its files, which newer clients keep after `hf download`."""
    import huggingface_hub
    from huggingface_hub import errors

    if hasattr(huggingface_hub, "get_cached_repo_tree"):
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError, OSError, ValueError):
            return {file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=revision)}
    return None


def download(repository: str, file: str, revision: str | None, *, asks_anyway: bool = False) -> Path | None:
    """None if the repository has no such file. Unless it `asks_anyway`, another process's answer will do."""
    cache = _spare_cache() or _usual_cache()
    if cache != _usual_cache():
        os.environ.setdefault("HF_XET_CACHE", str(cache / ".xet"))  # Its downloader writes under HF_HOME too.
    name = f"riffle-{hash_value([repository, file])}"
    while True:
        # Beside the files, since nodes that share those may each have a RIFFLE_CACHE of their own.
        claim = Claim(cache / _CLAIMS, name)
        claim.wait()
        with claim:
            if not asks_anyway and (found := cached(repository, file, revision)) is not True:
                return found or None
            try:
                facts = _look_up(repository, file, revision or "main", cache)
            except Exception as error:  # The client raises many types, some from its HTTP library.
                kind = UnreachableError if is_unreachable(error) else RefusedError
                raise kind(_explain(error, repository, file, revision)) from error
            try:
                return _store(repository, file, revision or "main", cache, name, *facts) if facts else None
            except Exception as error:
                if not claim.is_lost():  # Else this process stalled, and its successor has cleared its folder away.
                    raise RefusedError(_explain(error, repository, file, revision)) from error


def _look_up(repository: str, file: str, revision: str, cache: Path) -> tuple[str, str] | None:
    """Its commit and the name of its content. The client's download would hide an error behind an older copy."""
    import huggingface_hub
    from huggingface_hub import constants, errors

    if any(os.path.isabs(name) or ".." in Path(name).parts for name in (file, revision)):
        raise ValueError("that path leads out of the repository")
    address = huggingface_hub.hf_hub_url(repository, file, revision=revision)
    try:
        facts = ask(lambda: huggingface_hub.get_hf_file_metadata(address, timeout=constants.HF_HUB_ETAG_TIMEOUT))
    except errors.HfHubHTTPError as error:
        if (commit := _commit_without(repository, file, revision, error)) is None:
            raise
        if _PLAIN_NAME.fullmatch(commit):
            with contextlib.suppress(OSError):
                replace_file(_folder_of(repository, cache) / ".no_exist" / commit / file, b"")
        return None
    commit, content = facts.commit_hash or "", facts.etag or ""
    if not _PLAIN_NAME.fullmatch(commit) or not _PLAIN_NAME.fullmatch(content):
        raise ValueError("what answered is no Hub; see to HF_ENDPOINT and any proxy")
    return commit, content


def _commit_without(repository: str, file: str, revision: str, error: Exception) -> str | None:
    """The commit that lacks the file, if that is what the error means."""
    import huggingface_hub
    from huggingface_hub import errors

    if isinstance(error, errors.EntryNotFoundError):
        return str(error.response.headers.get("X-Repo-Commit", ""))  # type: ignore[attr-defined]
    if type(error) is errors.HfHubHTTPError and http_status(error) == 404:
        # A mirror may drop the header that says what was not found. Then the list of files tells.
        with contextlib.suppress(Exception):
            about = ask(lambda: huggingface_hub.model_info(repository, revision=revision, timeout=_LISTING_SECONDS))
            if about.siblings and file not in {own.rfilename for own in about.siblings}:
                return about.sha
    return None


def _store(repository: str, file: str, revision: str, cache: Path, claim: str, commit: str, content: str) -> Path:
    import huggingface_hub

    folder = _folder_of(repository, cache)
    path, blob, reference = folder / "snapshots" / commit / file, folder / "blobs" / content, folder / "refs" / revision
    if not path.is_file():
        with _private_folder(folder / f".{claim}") as private:
            if not blob.is_file():
                with locks_that_may_fail():
                    fetched = huggingface_hub.hf_hub_download(
                        repository, file, revision=commit, cache_dir=cache, local_dir=private / "files"
                    )
                with open(fetched, "rb") as written:  # Or a node that dies now may leave the name without the bytes.
                    os.fsync(written.fileno())
                _move(Path(fetched), blob)
            try:
                (link := private / "link").symlink_to(os.path.relpath(blob, path.parent))
            except OSError:  # Without links, the client too keeps the file itself there.
                link = blob
            _move(link, path)
    if revision != commit and not (reference.is_file() and reference.read_text() == commit):
        replace_file(reference, commit.encode())
    return path


@contextlib.contextmanager
def _private_folder(parent: Path) -> Iterator[Path]:
    """`parent` goes with the claim, so whatever else lies in it was left by a holder that is gone."""
    try:
        with temporary_folder(parent, even_if_live=True) as private:
            yield private
    finally:
        with contextlib.suppress(OSError):
            parent.rmdir()


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(path, target)


def _folder_of(repository: str, cache: Path) -> Path:
    return cache / "--".join(["models", *repository.split("/")])


def _caches() -> Iterator[Path]:
    yield _usual_cache()
    if spare := _spare_cache():
        yield spare


def _usual_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _spare_cache() -> Path | None:
    """A folder of riffle's, if the client's own cache cannot be written."""
    usual = _usual_cache()
    has_no_home = usual.parts[:1] == ("~",)
    return cache_folder("hub") if has_no_home or not (can_write(usual) and can_write(usual / _CLAIMS)) else None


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
    remedy = (
        "Check the name, then run `riffle models pull` where there is a connection, with the same HF_HOME"
        if is_unreachable(error)
        else "Mend that or wait, then run again"
    )
    return (
        f"The model {repository!r} is not a local path, and its {file} could not be fetched from the Hugging Face Hub "
        f"({cause_of(error)}). {remedy}; or {_LOCAL_COPY}."
    )
