"""Uploading to the Hugging Face Hub: a finished model at once, and checkpoints in the background."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from threading import Lock, Thread
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, utils

from argonne.console import is_interactive, log, warn
from argonne.data.tokenizer.files import TOKENIZER_FILES
from argonne.errors import ArgonneError, UserError
from argonne.files import read_json, write_json
from argonne.hub import quiet, reason, within
from argonne.ownership import release
from argonne.records import from_dict

ANSWER_SECONDS = 15.0

_WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_MODEL_FILES = ("README.md", "modeling_argonne*.py", *_WEIGHT_FILES, *TOKENIZER_FILES, *_ADAPTER_FILES)
_CHECKPOINT_FILES = ("checkpoint_step_*",)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that can write."

_Files = Mapping[str, Path | bytes]  # by their names in the repository


class HubUnavailable(UserError):
    """The Hub is down, busy or unreachable, so a retry may succeed."""


def check_access(repo: str, private: bool = True) -> None:
    """Check that a push will be accepted. This creates the repository if it doesn't exist."""
    _, is_private = _open_repo(repo, private)
    if is_private and not private:
        warn(f"{repo} exists and is private, and --public won't change that. Publish it in its settings on the Hub.")


def push_folder(folder: Path, repo: str, message: str, private: bool = True, written: _Files | None = None) -> str:
    """Replace the repository's model with the one in `folder`, in one commit. Returns the commit's URL.

    `written` is what `write_folder` returned. The folder's own files under a model's names are then left out too.
    """
    files = written or {
        name: path for name, path in _files_under(folder, folder).items() if _matches(name, _MODEL_FILES)
    }
    if not any(name.endswith(".safetensors") for name in files):
        raise UserError(f"{folder} holds no model to push. Write one with `argonne export`.")
    return _push(repo, files, _MODEL_FILES, message, private)


def push_file(path: Path, repo: str, message: str, private: bool = True) -> str:
    """Add one file to the repository, beside whatever it holds. Returns the commit's URL."""
    return _push(repo, {path.name: path}, (), message, private)


def _push(repo: str, files: _Files, replaced: Sequence[str], message: str, private: bool) -> str:
    try:
        full_name, _ = _open_repo(repo, private)
        with quiet(bars=is_interactive()):
            return _commit(full_name, "main", files, replaced, message)
    except Exception as error:  # the client lets through the errors of every library beneath it
        raise ArgonneError(f"the push to {repo} failed: {reason(error)}") from error


@dataclass(frozen=True)
class Pushed:
    """A run's pushed.json: what it last put on each branch, and its checkpoints' blobs that the Hub still stores."""

    commits: dict[str, str] = field(default_factory=dict)  # by REPO@BRANCH
    blobs: tuple[str, ...] = ()  # SHA-256

    @staticmethod
    def read(out: Path) -> "Pushed":
        try:
            return from_dict(Pushed, read_json(out / "pushed.json"))
        except UserError:  # at worst something is pushed twice
            return Pushed()

    def write(self, out: Path) -> None:
        write_json(out / "pushed.json", asdict(self))

    def has(self, repo: str, branch: str, name: str) -> bool:
        return self.commits.get(f"{repo}@{branch}") == name

    def adding(self, repo: str, branch: str, name: str) -> "Pushed":
        return replace(self, commits=self.commits | {f"{repo}@{branch}": name})


class _Upload(NamedTuple):
    path: Path
    message: str
    healthy: bool


class CheckpointUploader:
    """Pushes checkpoints to a branch from a thread. Only the newest one is queued, so no backlog builds up."""

    def __init__(self, repo: str, branch: str, private: bool = True) -> None:
        self.repo = repo
        self.branch = branch
        self.private = private
        self._lock = Lock()
        self._waiting: list[_Upload] = []
        self._thread: Thread | None = None

    def submit(self, path: Path, message: str, healthy: bool = True) -> None:
        """Queue a checkpoint, file or folder, and `release` it when it is no longer needed. Returns at once.

        One from a loss spike takes the place of no healthy one, here or on the Hub, since a rollback may need that.
        """
        upload = _Upload(path, message, healthy)
        with self._lock:
            if self._thread is None:
                self._thread = Thread(target=self._drain, args=(upload,), name="hub-upload", daemon=True)
                self._thread.start()
                return
            while self._waiting and (healthy or not self._waiting[-1].healthy):
                old = self._waiting.pop().path
                release(old)
                log(f"The push to {self.repo} is slower than training: {path.name} goes in place of {old.name}.")
            self._waiting.append(upload)

    def close(self, timeout: float | None = None) -> None:
        """Wait for the uploads, for `timeout` seconds at most."""
        thread = self._thread
        if thread is None:
            return
        if timeout != 0:
            log(f"Waiting for the push to {self.repo}. The checkpoint is already safe on disk.")
        thread.join(timeout)
        if thread.is_alive():
            with self._lock:
                for upload in self._waiting:
                    release(upload.path)
                self._waiting.clear()
            warn(f"the last checkpoint is saved, but its push to {self.repo} did not finish in time")

    def _drain(self, upload: _Upload) -> None:
        while True:
            try:
                with quiet():
                    self._push(*upload)
            except Exception as error:  # whatever went wrong, training goes on
                warn(f"{upload.path.name} is saved, but was not pushed to {self.repo}: {reason(error)}")
            release(upload.path)
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return
                upload = self._waiting.pop(0)

    def _push(self, path: Path, message: str, healthy: bool) -> None:
        out = path.parent
        repo, _ = _open_repo(self.repo, self.private)
        files = _files_under(path, out) if path.is_dir() else {path.name: path.resolve(strict=True)}
        hub.HfApi().create_branch(repo, branch=self.branch, exist_ok=True)
        _commit(repo, self.branch, files, _CHECKPOINT_FILES if healthy else (), message)
        pushed = Pushed.read(out).adding(self.repo, self.branch, path.name)
        try:
            new = (blob for name, blob in _blobs(repo, self.branch).items() if name in files)
            pushed = replace(pushed, blobs=tuple(sorted({*pushed.blobs, *new})))
            pushed = replace(pushed, blobs=_delete_unused(repo, pushed.blobs))
        except Exception as error:  # they stay listed, so the next push tries again
            warn(f"the earlier checkpoints still take up storage in {self.repo}: {reason(error)}")
        pushed.write(out)


def _blobs(repo: str, revision: str) -> dict[str, str]:
    """The SHA-256 of each large file, by its path."""
    entries = hub.HfApi().list_repo_tree(repo, revision=revision, recursive=True)
    return {entry.path: lfs.sha256 for entry in entries if (lfs := getattr(entry, "lfs", None))}


def _delete_unused(repo: str, ours: tuple[str, ...]) -> tuple[str, ...]:
    """Delete our blobs that no branch or tag refers to, since history counts as storage. Returns those that remain."""
    api = hub.HfApi()
    refs = api.list_repo_refs(repo)
    used = {blob for ref in (*refs.branches, *refs.tags) for blob in _blobs(repo, ref.name).values()}
    if unused := set(ours) - used:
        stored = [file for file in api.list_lfs_files(repo) if file.file_oid in unused]
        api.permanently_delete_lfs_files(repo, stored, rewrite_history=False)  # others' commits keep their ids
    return tuple(blob for blob in ours if blob in used)


def _files_under(folder: Path, root: Path) -> dict[str, Path]:
    return {path.relative_to(root).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _commit(repo: str, branch: str, files: _Files, replaced: Sequence[str], message: str) -> str:
    """Add `files`, and delete other files that match `replaced`, since a loader would pick up stale shards."""
    api = hub.HfApi()
    stale = [name for name in api.list_repo_files(repo, revision=branch) if _matches(name, replaced)]
    operations: list[hub.CommitOperationDelete | hub.CommitOperationAdd] = [
        *(hub.CommitOperationDelete(name) for name in stale if name not in files and name != "README.md"),
        *(hub.CommitOperationAdd(name, path) for name, path in files.items()),
    ]
    return api.create_commit(repo, operations, commit_message=message, revision=branch).commit_url


def _open_repo(repo: str, private: bool) -> tuple[str, bool]:
    """Create the repository if need be, and check write access. Returns its full name and whether it is private."""
    try:
        utils.validate_repo_id(repo)
    except ValueError as error:
        raise UserError(f"--push-to-hub takes a name such as my-name/my-model, but got {repo!r}.") from error
    if constants.HF_HUB_OFFLINE:
        raise HubUnavailable("--push-to-hub needs the network, but HF_HUB_OFFLINE is set. Unset it, or push later.")
    if not hub.get_token():
        raise UserError(f"--push-to-hub needs a Hugging Face token, and none was found. {_LOG_IN}")

    def ask() -> tuple[str, bool]:
        api = hub.HfApi()
        full_name = api.create_repo(repo, private=private, exist_ok=True).repo_id
        api.auth_check(full_name, write=True)
        return full_name, bool(api.model_info(full_name).private)

    try:
        with quiet():
            full_name, is_private = within(ANSWER_SECONDS, ask)
    except Exception as error:
        raise _explain_refusal(repo, error) from error
    if private and not is_private:
        raise UserError(f"{full_name} exists and is public. Add --public to push there, or choose another name.")
    return full_name, is_private


def _explain_refusal(repo: str, error: Exception) -> UserError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status == 401:
        return UserError(f"the Hub does not accept your token. {_LOG_IN}")
    if status in (403, 404):
        return UserError(f"your token may not write to {repo}. Check the owner's name. {_LOG_IN}")
    if status is not None and status < 500 and status not in (408, 429):
        return UserError(f"the Hub refused {repo}: {reason(error)}")
    return HubUnavailable(f"the Hub at {constants.ENDPOINT} can't be reached ({reason(error)}).")
