"""Fetches files from the Hugging Face hub by name, and says plainly why one cannot be had."""

import contextlib
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_token,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from .errors import StartError

_TIMEOUT_SECONDS = 10


def pin(repo: str, revision: str | None, probe: str, cache_dir: str | None) -> tuple[str, bool]:
    """The commit that `revision` names now, and whether only the cache could tell.

    This takes one round trip, for the file `probe`, which the repository must hold.
    """
    wanted = revision or constants.DEFAULT_REVISION
    try:
        url = hf_hub_url(repo, probe, revision=wanted)
    except errors.HFValidationError:
        raise StartError(
            f"{repo!r} is not a folder, a URL or a hub name of the form owner/model."
        ) from None
    try:
        commit = get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).commit_hash
        if commit is None or not REGEX_COMMIT_HASH.fullmatch(commit):
            raise errors.FileMetadataError("its answer names no commit; check HF_ENDPOINT")
    except errors.RevisionNotFoundError:
        raise StartError(f"{repo} has no revision {wanted!r}. Check --revision.") from None
    except errors.RemoteEntryNotFoundError:
        raise StartError(
            f"{repo} has no {probe}. podserve needs a model in the format of transformers."
        ) from None
    except Exception as error:
        cached = try_to_load_from_cache(repo, probe, cache_dir, wanted)
        if not isinstance(cached, str):
            raise _refusal(repo, probe, error) from None
        return Path(cached).parent.name, True
    if not REGEX_COMMIT_HASH.fullmatch(wanted):
        _remember(repo, cache_dir, f"refs/{wanted}", commit)
    return commit, False


def cached(repo: str, commit: str, name: str, cache_dir: str | None) -> str | None:
    """The path of a file that is already in the cache."""
    path = try_to_load_from_cache(repo, name, cache_dir, commit)
    return path if isinstance(path, str) else None


def fetch(repo: str, commit: str, name: str, cache_dir: str | None) -> str | None:
    """The local path of a file, or None if that commit has none."""
    known = try_to_load_from_cache(repo, name, cache_dir, commit)
    if known is not None:
        return known if isinstance(known, str) else None
    try:
        return hf_hub_download(repo, name, revision=commit, cache_dir=cache_dir)
    except errors.RemoteEntryNotFoundError:
        _remember(repo, cache_dir, f".no_exist/{commit}/{name}", "")
        return None
    except Exception as error:
        # A mirror answers a bare 404. It may only lack the file, so the cache is not told.
        if _status(error.__cause__) == 404:
            return None
        raise _refusal(repo, name, error) from None


def _remember(repo: str, cache_dir: str | None, entry: str, text: str) -> None:
    """Notes in the hub's cache what its own client would, had we not asked by commit."""
    root = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
    path = root / repo_folder_name(repo_id=repo, repo_type="model") / entry
    # The cache may be a read-only volume.
    with contextlib.suppress(OSError):
        if not path.is_file() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _refusal(repo: str, name: str, error: Exception) -> StartError:
    token = "Check that HF_TOKEN has access to it" if get_token() else "Set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return StartError(
            f"{repo} is gated. {token}, after accepting its terms at https://huggingface.co/{repo}."
        )
    if isinstance(error, errors.RepositoryNotFoundError) or _status(error) in (401, 403, 404):
        return StartError(
            f"There is no folder {repo!r}, and the hub shows no such model. Check the spelling. "
            f"{token} if the model is private."
        )
    if constants.is_offline_mode():
        return StartError(f"{name} of {repo} is not in the cache, and HF_HUB_OFFLINE is set.")
    cause = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
    return StartError(f"Cannot fetch {name} of {repo} from the hub, nor find it cached: {cause}")
