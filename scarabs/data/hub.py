"""A data set on the Hugging Face hub. It is read as files, so no script of it runs, and `datasets` is not needed."""

import glob
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Self

from scarabs.core.errors import InputError
from scarabs.core.job_paths import HUB
from scarabs.core.storage import Place
from scarabs.data.cards import DICT_FILE, INFO_FILE, INFOS_FILE, README, STATE_FILE

_ADDRESS = re.compile(rf"{HUB}([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[\w-]+|[^/]+))?(?:/(.*))?")
_RECORDS = (README, ".gitattributes", DICT_FILE, INFOS_FILE, f"*{INFO_FILE}", STATE_FILE, f"*/{STATE_FILE}")
_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class HubDataSet:
    key: str  # of the job
    id: str
    revision: str | None
    path: str  # a file, folder or glob in it. Empty for all of it.

    @classmethod
    def at(cls, address: str, key: str) -> Self:
        if not (found := _ADDRESS.fullmatch(address)):
            raise InputError(f"{key}: {address} is not a data set's address. Write {HUB}OWNER/NAME.")
        return cls(key, found[1], found[2], (found[3] or "").strip("/"))

    @property
    def version(self) -> str:
        return self.id + (f"@{self.revision}" if self.revision else "")

    def __str__(self) -> str:
        return f"{HUB}{self.version}/{self.path}".rstrip("/")

    def pinned(self) -> Self:
        """At the commit that its revision stands for at present, by the hub or, without it, by its cache."""
        from huggingface_hub import HfApi

        if re.fullmatch(r"[0-9a-f]{40}", self.revision or ""):
            return self
        with self._explained():
            resolved = HfApi().resolve_revision(self.id, repo_type="dataset", revision=self.revision).resolved
        return replace(self, revision=resolved)

    def listing(self) -> tuple[Place, list[str]]:
        """Its folder in the hub's cache, and the names of its files. Only those that describe it are fetched."""
        from huggingface_hub import HfApi, get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError
        from huggingface_hub.utils import disable_progress_bars

        where: dict[str, Any] = {"repo_type": "dataset", "revision": self.revision}
        with self._explained(), disable_progress_bars():
            folder = Place.of(HfApi().snapshot_download(self.id, allow_patterns=list(_RECORDS), **where))
        try:
            names = sorted(file.path for file in get_cached_repo_tree(self.id, **where))
        except CachedRepoTreeNotFoundError:  # offline, in a cache that another client filled
            names = list(folder.sizes())
        return folder, names

    def includes(self, name: str) -> bool:
        patterns = glob.escape(self.path), self.path, f"{self.path}/*", self.path.replace("**/", "")
        return not self.path or any(fnmatchcase(name, pattern) for pattern in patterns)

    def download(self, names: Sequence[str]) -> None:
        from huggingface_hub import HfApi

        fetch = partial(HfApi().hf_hub_download, self.id, repo_type="dataset", revision=self.revision)
        with self._explained(), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(fetch, names))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise InputError(
                f"{self.key}: the data set {self.id} is gated. Accept its terms on the hub, and set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{self.key}: the data set {self.id} has no revision {self.revision}. Check it.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{self.key}: {self.id} does not exist, as a path or as a data set on the hub. Check its spelling, "
                "and for a private data set, HF_TOKEN."
            ) from None
        except (OSError, errors.HTTPError, errors.RevisionResolutionError) as error:
            raise InputError(
                f"{self.key}: {self.id} does not exist as a path, and cannot be fetched as a data set of the hub "
                f"({type(error).__name__}). Check the path, or else the connection and HF_HUB_OFFLINE."
            ) from None
