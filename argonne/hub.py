"""Fetching models and datasets through the Hugging Face Hub's clients, which keep the caches.

Argonne adds a short wait for a Hub that doesn't answer, silence, and errors of one line.
"""

import difflib
import hashlib
import logging
import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeVar
from urllib.parse import quote

from argonne.console import is_interactive, log
from argonne.errors import ArgonneError, MissingData, UserError, first_line

T = TypeVar("T")

PATIENCE_S = 5.0  # for the Hub's first answer
_silent_until: dict[str, float] = {}  # by endpoint. Opening a model takes several look-ups, and only one should wait

_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".json", ".model", ".txt", ".yaml")
# Any other name without an owner is taken for a path.
_OWNERLESS_IDS = {f"gpt2{size}": f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")}
_OWNERLESS_IDS["distilgpt2"] = "distilbert/distilgpt2"

_DATASET_SYNTAX = "hf://datasets/OWNER/NAME[@REVISION][:config=NAME][:split=NAME], or hf://FOLDER for a local copy"
_DATASET = re.compile(
    r"hf://(?:datasets/(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>[^:]+))?|(?P<folder>[/.~][^:]*))"
    r"(?::config=(?P<config>[^:]+)|:split=(?P<split>[^:]+))*",
    re.ASCII,
)
_STREAMABLE_SETTINGS = ("name", "version", "data_dir", "data_files", "description", "features", "sep")


def fetch_folder(source: str | Path, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Return a local folder as it is. For a Hub id, download the files that match `patterns` into the cache."""
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        if revision:
            raise UserError(f"{source} is a local folder, which has no revision {revision!r}. Drop the revision.")
        return Path(path)
    if os.path.exists(path):
        raise UserError(f"{source} is a file, but a folder or a Hub id is needed here.")
    name, _, named_revision = path.partition("@")
    repo = _OWNERLESS_IDS.get(name, name)
    if not _MODEL_ID.fullmatch(repo) or repo.endswith(_FILE_SUFFIXES):
        raise _no_such_path(path)
    if revision and named_revision and revision != named_revision:
        raise UserError(f"{source} names a revision, and {revision!r} was given too. Give one.")
    with quiet(bars=is_interactive()):
        return Path(_fetch_model(repo, list(patterns), revision or named_revision or None))


def _fetch_model(repo: str, patterns: list[str], revision: str | None) -> str:
    from huggingface_hub import errors, snapshot_download

    download = partial(snapshot_download, repo, revision=revision, allow_patterns=patterns)
    try:
        cached = download(local_files_only=True)
    except errors.LocalEntryNotFoundError:
        cached = None
    except errors.HFValidationError as error:
        raise _no_such_path(repo) from error
    # `pretrained/finl` looks like a Hub id. A local `pretrained` tells them apart, unless a revision is named.
    if not cached and not revision and Path(repo).parent.is_dir():
        raise UserError(f"{_no_such_path(repo)} For the Hub's model of this name, write {repo}@main.")

    name = f"{repo}@{revision}" if revision else repo
    failure = _probe(repo, revision)
    if failure and cached:
        return cached
    if failure:
        raise _explain(name, failure) from failure
    if not cached:
        _announce_once(name)
    try:
        return download()
    except errors.GatedRepoError as error:
        raise _explain(name, error) from error
    except Exception as error:  # the client's transport, and with it the errors' class, differs between versions
        raise ArgonneError(f"downloading {name} failed: {reason(error)}. Run the command again.") from error


@cache
def _announce_once(name: str) -> None:
    log(f"Downloading {name} from the Hugging Face Hub")


def _no_such_path(source: str) -> UserError:
    path = Path(source)
    hint = "Give a path that exists, or a Hub id: owner/name."
    with suppress(OSError):
        for close in difflib.get_close_matches(path.name, os.listdir(path.parent), n=1):
            hint = f"Did you mean {path.with_name(close)}?"
    return UserError(f"there is no file or folder {source!r}. {hint}")


def _explain(name: str, failure: Exception) -> UserError:
    from huggingface_hub import errors

    if isinstance(failure, errors.RevisionNotFoundError):
        repo, _, revision = name.partition("@")
        return UserError(f"{repo} has no revision {revision!r}. Give a branch, a tag or a commit.")
    if isinstance(failure, errors.GatedRepoError):
        return UserError(f"{name} is gated. Accept its terms on its Hub page, then run `hf auth login`.")
    if isinstance(failure, errors.HfHubHTTPError) and failure.response.status_code in (401, 403, 404):
        return UserError(
            f"{name} is neither a local path nor a model that the Hub lets you see. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    return UserError(
        f"{name} is neither a local path nor fully cached, and the Hub can't be reached "
        f"({reason(failure)}). Run the same command on a machine that has a network and shares HF_HOME: "
        "`--dry-run` fetches what a run needs."
    )


def is_dataset(item: str) -> bool:
    return item.startswith("hf://")


def download_dataset(item: str) -> list[Path]:
    """Download a split into the `datasets` cache and return its Arrow files. Offline, use the cached copy."""
    with _open_dataset(item) as (builder, split):
        is_remote = item.startswith("hf://datasets/")
        builder.download_and_prepare(verification_mode=None if is_remote else "no_checks")
        return [Path(file["filename"]) for file in builder.as_dataset(split).cache_files]


def list_dataset(item: str) -> list[str]:
    """The paths or URLs of a split's original files, for streaming them without a download."""
    with _open_dataset(item) as (builder, split):
        config = builder.config
        if not config.data_files:
            raise MissingData(f"{item} can't be streamed without the Hub. Drop --streaming to use the cached copy.")
        defaults = {field.name: field.default for field in fields(config) if field.name not in _STREAMABLE_SETTINGS}
        if settings := ", ".join(name for name in defaults if getattr(config, name) != defaults[name]):
            raise UserError(f"{item} can't be streamed, since its card sets {settings}. Drop --streaming.")
        return config.data_files[split]


@contextmanager
def _open_dataset(item: str) -> Iterator[tuple[Any, str]]:
    """Yield the `datasets` builder and the split that a --data item names."""
    import datasets
    from huggingface_hub import constants, errors

    parts = _DATASET.fullmatch(item)
    if not parts:
        raise UserError(f"{item} does not name a dataset. Write {_DATASET_SYNTAX}.")
    repo, revision, folder, config, split = parts.groups()
    split = split or "train"
    with ExitStack() as stack:
        _silence_datasets(stack)
        failure = _probe(repo, revision, repo_type="dataset", expand=["sha"]) if repo else None
        if isinstance(failure, errors.RevisionNotFoundError):
            raise _explain(f"{repo}@{revision}", failure)
        if failure:  # `datasets` itself would retry for minutes
            for settings in (vars(datasets.config), vars(constants)):
                stack.callback(settings.update, HF_HUB_OFFLINE=settings["HF_HUB_OFFLINE"])
                settings.update(HF_HUB_OFFLINE=True)
        elif repo:
            log(f"fetching {repo} from the Hugging Face Hub")
        try:
            if repo:
                builder = datasets.load_dataset_builder(repo, config, revision=revision)
            else:
                builder = _local_builder(folder, config)
            splits = builder.config.data_files or builder.info.splits
            if split not in splits:
                names = ", ".join(map(str, splits))
                raise UserError(f"{item} has no split {split!r}. Add :split=NAME with one of: {names}.")
            yield builder, split
            _check_cached_copy(builder, item, revision or "main", config or "default", online=not failure)
        except UserError:
            raise
        except Exception as error:  # `datasets` passes on whatever its readers and its client raise
            if failure:
                raise MissingData(
                    f"{item} is not cached, and can't be fetched from the Hub ({reason(failure)}). "
                    "Check the name and `hf auth login`, or run `prepare` on a machine with a network."
                ) from error
            cause = shorten(f"{error}: {error.__cause__}" if error.__cause__ else str(error) or repr(error), 600)
            raise UserError(f"{item} can't be loaded: {cause.rstrip('.')}. Write {_DATASET_SYNTAX}.") from error


def _local_builder(folder: str, config: str | None) -> Any:
    """`datasets` knows a folder by its name and its card alone, so each state of the files gets a cache of its own."""
    import datasets

    path = os.path.abspath(os.path.expanduser(folder))
    if not os.path.isdir(path):
        raise MissingData(f"there is no folder {path}. Write {_DATASET_SYNTAX}.")
    splits = datasets.load_dataset_builder(path, config).config.data_files
    changes = [(name, os.stat(name).st_ctime_ns) for names in splits.values() for name in names]
    stamp = hashlib.sha256(repr(changes).encode()).hexdigest()[:16]
    return datasets.load_dataset_builder(path, config, cache_dir=f"{datasets.config.HF_DATASETS_CACHE}/local-{stamp}")


def _check_cached_copy(builder: Any, item: str, revision: str, config: str, online: bool) -> None:
    """Offline, `datasets` returns whichever copy was cached last. So online we note on each copy what it is."""
    folder = Path(builder.cache_dir)
    asked = {f"revision={quote(revision, safe='')}", f"config={config}"}
    if online:
        with suppress(OSError):  # a stream has no copy, and a shared cache may be read-only
            for name in asked:
                (folder / name).touch()
        return
    noted = {path.name for path in folder.glob("*=*")} or {"revision=main"}
    if other := asked - noted - {f"revision={folder.name}", f"config={builder.config.name}"}:
        raise MissingData(f"the Hub can't be reached, and the cached copy of {item} is not of {min(other)}.")


def _silence_datasets(stack: ExitStack) -> None:
    import datasets

    stack.enter_context(quiet(bars=is_interactive()))
    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore")
    stack.callback(datasets.logging.set_verbosity, datasets.logging.get_verbosity())
    datasets.logging.set_verbosity(logging.CRITICAL)
    if not (is_interactive() or datasets.are_progress_bars_disabled()):
        datasets.disable_progress_bars()
        stack.callback(datasets.enable_progress_bars)


def _probe(repo: str, revision: str | None, **query: Any) -> Exception | None:
    """Ask the Hub about a repo. Returns the error, or None if the Hub answered."""
    from huggingface_hub import HfApi

    api = HfApi()
    if time.monotonic() < _silent_until.get(api.endpoint, 0):
        return TimeoutError(f"no answer in {PATIENCE_S:g} s")
    ask = partial(api.repo_info, repo, revision=revision, timeout=2 * PATIENCE_S, **query)
    try:
        within(PATIENCE_S, ask)
    except Exception as error:  # the client's transport, and with it the errors' class, differs between versions
        if isinstance(error, TimeoutError):
            _silent_until[api.endpoint] = time.monotonic() + 60
        return error
    return None


def within(seconds: float, call: Callable[[], T]) -> T:
    """Return `call()` or raise TimeoutError. Behind a firewall that drops packets, the client waits for minutes."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([future], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} s")
    return future.result()


def reason(error: BaseException) -> str:
    """The error's cause in one line."""
    while error.__cause__ is not None and type(error) is RuntimeError:  # "Error while uploading", which wraps the cause
        error = error.__cause__
    words = getattr(error, "server_message", None) or error
    return first_line(words).rstrip(".") or type(error).__name__


@contextmanager
def quiet(bars: bool = False) -> Iterator[None]:
    """Suppress the client's warnings and retry notices, and its progress bars unless `bars`."""
    from huggingface_hub import utils

    logger = logging.getLogger("huggingface_hub")
    with ExitStack() as restore:
        if logger.level != logging.CRITICAL:  # else another thread is in here, and will restore it
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if not (bars or utils.are_progress_bars_disabled() or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ):
            utils.disable_progress_bars()
            restore.callback(utils.enable_progress_bars)
        yield
