"""A repository on the Hugging Face hub, or as much of it as is cached when the hub cannot be reached."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from atom_core.checkpoint.names import CONFIG
from atom_core.errors import cannot_load

logger = logging.getLogger(__name__)

_BAR_DELAY_SECONDS = 1


class Listing(NamedTuple):
    """A repository's files, as paths from its root."""

    files: Sequence[str]
    commit: str | None = None
    cached: Path | None = None
    """If the hub was not reached: the cache's folder, which is what `files` then lists."""


@dataclass(frozen=True)
class Repository:
    """A process asks the hub each question only once."""

    name: str
    revision: str | None = None
    cache_dir: str | None = None
    token: str | bool | None = None

    def listing(self) -> Listing:
        return _listing(self)

    def download(self, *patterns: str) -> Path:
        """The folder in the cache, with those files that match. The caller must check for any that it needs."""
        return self.listing().cached or _download(self, patterns)


def is_repository_name(name: str) -> bool:
    """Whether the hub could have a repository of this name."""
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


@functools.cache
def _listing(repository: Repository) -> Listing:
    from huggingface_hub import HfApi, constants

    with _refusing(repository):
        try:
            commit = _commit(repository)
            return Listing(HfApi(token=repository.token).list_repo_files(repository.name, revision=commit), commit)
        except Exception as error:
            if (folder := _cached_folder(repository)) is None:
                raise
            if not constants.HF_HUB_OFFLINE:
                logger.warning(
                    "ATOM uses its cached copy of %s, since asking the hub failed: %s", repository.name, error
                )
    return Listing([str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()], cached=folder)


def _commit(repository: Repository) -> str | None:
    """The commit that config.json comes from. A branch can move between downloads, and some mirrors list only this."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        config = hf_hub_download(repository.name, CONFIG, **_options(repository, repository.revision))
    except EntryNotFoundError:
        return repository.revision  # its other files tell what it is instead
    return Path(config).parent.name


def _cached_folder(repository: Repository) -> Path | None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    options = _options(repository, repository.revision)
    try:
        # With every file ignored, the library accepts a partial copy.
        return Path(snapshot_download(repository.name, local_files_only=True, ignore_patterns="*", **options))
    except LocalEntryNotFoundError:
        return None


@functools.cache
def _download(repository: Repository, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        """Files that are cached or small show none."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs, delay=_BAR_DELAY_SECONDS)  # type: ignore[no-untyped-call]

    options = _options(repository, repository.listing().commit)
    with _refusing(repository):
        return Path(snapshot_download(repository.name, allow_patterns=list(patterns), tqdm_class=DelayedBar, **options))


def _options(repository: Repository, revision: str | None) -> dict[str, Any]:
    return {"revision": revision, "cache_dir": repository.cache_dir, "token": repository.token}


@contextlib.contextmanager
def _refusing(repository: Repository) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise cannot_load(
            f"{repository.name} is not a folder, and fetching it from the hub failed: {error}",
            "Check the name, the network and your token, or give a folder.",
        ) from error
