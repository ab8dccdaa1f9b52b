"""Quoting other programs' output in the report, without what would identify the user or the machine."""

import contextlib
import getpass
import re
import socket
from pathlib import Path

from tools.bench.measure import ROOT

_FOLDERS = re.compile(r"(?<![\w/])/+(?:[^\s/'\"`]+/)+")  # of an absolute path
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\b(?:[0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\b")


def redact(text: str) -> str:
    """Keep a path's part within the checkout or site-packages, or else its last name. Drop names and addresses."""
    text = text.replace(f"{ROOT}/", "")
    if Path.home().name:  # a container's may be the root
        text = text.replace(str(Path.home()), "/home/<user>")  # it may have spaces
    text = re.sub(r"[^\s'\"`]*/site-packages/", "", text)
    text = _FOLDERS.sub(".../", text)
    text = _ADDRESS.sub("<address>", text)
    host = socket.gethostname().partition(".")[0]
    text = _replace_word(text, rf"{re.escape(host)}(?:\.[\w-]+)*", "<host>")
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        text = _replace_word(text, re.escape(getpass.getuser()), "<user>")
    return text


def _replace_word(text: str, pattern: str, replacement: str) -> str:
    """An underscore ends a word here, as in torchinductor_USER."""
    return re.sub(rf"(?<![A-Za-z0-9<]){pattern}(?![A-Za-z0-9])", replacement, text)


def quote(text: str) -> str:
    """A Markdown code block. Its fence is longer than any that an error message has."""
    return f"````text\n{redact(text).strip()}\n````"
