"""When a command must have ended."""

import os
import re
import shutil
import subprocess
import time

from argonne.console import warn
from argonne.errors import UserError

_NUMBER = r"(\d+(?:\.\d+)?)"
_WITH_UNITS = rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?"
_WITH_COLONS = r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)"


def deadline(limit: str | None, began: float) -> float | None:
    """The Unix time by which the command must have ended, from `--time-limit` or else from SLURM."""
    if limit is not None:
        return began + parse_duration(limit)
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if end.isdigit():
        return float(end)
    job = os.environ.get("SLURM_JOB_ID")
    if job and shutil.which("squeue"):  # before SLURM 23.02
        try:
            answer = subprocess.run(["squeue", "-h", "-j", job, "-o", "%L"], capture_output=True, text=True, timeout=20)
            left = answer.stdout.strip()
            return None if left == "UNLIMITED" else time.time() + parse_duration(left)
        except (subprocess.TimeoutExpired, UserError):
            warn("SLURM didn't say when this job ends. Give --time-limit.")
    return None


def parse_duration(text: str) -> float:
    """The seconds in `3h50m`, `90s`, a bare number, or SLURM's `[[days-]hours:]minutes:seconds`."""
    text = text.replace(" ", "").lower()
    spelt = f"{text}s" if re.fullmatch(_NUMBER, text) else text
    match = re.fullmatch(_WITH_UNITS, spelt) or re.fullmatch(_WITH_COLONS, text)
    if match:
        days, hours, minutes, seconds = map(float, match.groups("0"))
        seconds += 86400 * days + 3600 * hours + 60 * minutes
        if seconds:
            return seconds
    raise UserError(f"--time-limit is {text!r}, but must be a length of time such as 3h50m, 45m or 3:50:00.")
