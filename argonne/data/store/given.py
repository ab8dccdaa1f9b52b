"""Stores that users name: the folder of `prepare --store`, and those that --data gives.

Such a folder is a cache of its own, with a store.json that names its latest store. Adding files leaves the earlier
ones as they are, so a run goes on with the one that it began on.
"""

import glob
import os
from dataclasses import dataclass
from pathlib import Path

from argonne.console import log
from argonne.data.options import DataOptions
from argonne.data.store.base import read_versioned, write_versioned
from argonne.data.store.merge import merge
from argonne.data.store.tokens import TOKENIZER, TokenManifest, TokenStore, is_token_store, keep_tokenizer
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import load_tokenizer
from argonne.errors import UserError
from argonne.ownership import is_ours, is_store_folder


@dataclass(frozen=True)
class Latest:
    """The store.json of such a folder."""

    latest: str | None = None  # a name under stores/, once one is finished
    vocab_size: int | None = None  # as it was asked for


def _read_latest(folder: Path) -> Latest:
    return read_versioned(folder / TokenStore.manifest_name, Latest, TokenStore.version)


class StoreFolder:
    """The folder of `prepare --store`, which must be new, empty or ours."""

    def __init__(self, name: str, options: DataOptions) -> None:
        self.path = Path(name).expanduser().absolute()
        self._options = options
        if len(options.mix or ()) > 1:
            raise UserError("--store holds one source. Give each of --mix its own, with the same --tokenizer.")
        for item in filter(is_store, options.data or ()):
            raise UserError(f"{item} is already tokenized. Give --store the files, or copy that folder.")
        if not is_store_folder(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            for entry in sorted(os.listdir(self.path)):
                if not entry.startswith(".") and entry != "lost+found":
                    raise UserError(f"{self.path} holds {entry} already. Give --store a new or an empty folder.")
            self._write(Latest())
        self._before = _read_latest(self.path)

    def tokenizer(self) -> Tokenizer | None:
        """That of the shards so far. A new one, trained on more files, would make them all useless."""
        if not self._before.latest:
            return None
        kept = read_versioned(self.path / TOKENIZER, Tokenizer)
        options = self._options
        is_other = options.tokenizer and load_tokenizer(options.tokenizer).fingerprint != kept.fingerprint
        if is_other or options.vocab_size not in (None, kept.vocab_size, self._before.vocab_size):
            raise UserError(
                f"{self.path} was made with another tokenizer, of {kept.vocab_size:,} tokens. "
                "Drop --tokenizer, --vocab-size and --preset, or give another --store."
            )
        return kept

    def publish(self, store: TokenStore) -> None:
        keep_tokenizer(store.tokenizer(), self.path)
        self._write(Latest(store.folder.name, self._before.vocab_size or self._options.vocab_size))
        if self._before.latest not in (None, store.folder.name):
            earlier = store.folder.with_name(self._before.latest)
            log(f"{self.path} now holds what --data gives. Runs that began on it keep {earlier}.")

    def _write(self, latest: Latest) -> None:
        write_versioned(self.path / TokenStore.manifest_name, latest, TokenStore.version)


def is_store(item: str) -> bool:
    return bool(_stores_in(item))


def _stores_in(item: str) -> list[Path]:
    """The store that a --data item is, or those that it matches. A glob of files leaves out the cache's."""
    path = os.path.expanduser(item)
    if os.path.exists(path):
        return [Path(path).absolute()] * is_token_store(path)
    manifests = glob.glob(os.path.join(path, TokenStore.manifest_name), recursive=True)
    folders = {Path(manifest).parent.absolute() for manifest in manifests}
    stores = {folder for folder in folders if (folder / TOKENIZER).exists() or is_store_folder(folder)}
    for match in glob.iglob(path, recursive=True) if stores else ():
        other = Path(match).absolute()
        places = [other, *other.parents]
        is_above = "**" in path and other.is_dir()
        if stores.isdisjoint(places) and not is_above and not any(map(is_ours, places)):
            if all(is_ours(store) and not is_store_folder(store) for store in stores):
                return []
            raise UserError(f"{item} matches both the store {min(stores)} and {other}. Narrow it to one kind.")
    return sorted(store for store in stores if stores.isdisjoint(store.parents))


def open_store(item: str, before: str | None, cache: Path) -> TokenStore:
    """Open a --data item, which a resumed run had in the folder `before`. The stores of a glob are merged into one."""
    stores = [TokenStore.verified(_version_of(folder, before)) for folder in _stores_in(item)]
    first, *others = stores
    for other in others:
        if other.manifest.tokenizer != first.manifest.tokenizer:
            raise UserError(
                f"{first.folder} and {other.folder} were made with different tokenizers. "
                "`prepare` all that are trained on together with one --tokenizer."
            )

    def write(folder: Path) -> TokenManifest:
        keep_tokenizer(first.tokenizer(), folder)
        return merge(stores, [store.files["names"] for store in stores], first.tokenizer(), cache, folder)

    key = [(str(store.folder), store.manifest.sha256) for store in stores]
    return TokenStore.cached(cache, key, write) if others else first


def _version_of(folder: Path, before: str | None) -> Path:
    if not is_store_folder(folder):
        return folder
    name = _read_latest(folder).latest
    if not name:
        raise UserError(f"{folder} is not finished. Run the `prepare` command that began it again.")
    latest = folder / TokenStore.subfolder / name
    own = latest.with_name(Path(before or name).name)
    if own == latest or not own.is_dir():
        return latest
    log(f"{folder} has changed, and this run keeps it as it was. For the new files, branch with --data {latest}")
    return own
