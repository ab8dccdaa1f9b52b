"""Recognising an OOM, which each library reports in words of its own. This does not import torch."""

import re
import resource
from collections.abc import Iterator

from argonne.errors import first_line

ONEDNN_OOM = r"could not (create|execute) a primitive(?! descriptor)"  # all that oneDNN says of an OOM
_NCCL_OOM = r"Failed to (CUDA |HIP )?(calloc|malloc|realloc|host alloc)"
_OOM = re.compile(
    r"DefaultCPUAllocator|out of memory|bad_alloc|ALLOC_FAILED|(Cannot|can't) allocate memory|can't start new thread"
    rf"|{_NCCL_OOM}|{ONEDNN_OOM}"
)
_LOCKED_MEMORY = re.compile(r"ibv_(reg_\w*mr|create_)\w*.*Cannot allocate memory")  # InfiniBand's, through NCCL


def oom_message(error: BaseException) -> str | None:
    """The allocator's message if an OOM caused `error`, else None."""
    if locked_memory_message(error):
        return None
    for cause in _causes(error):
        kind = type(cause).__name__
        if isinstance(cause, MemoryError) or kind == "OutOfMemoryError":
            return first_line(cause) or kind
        if isinstance(cause, SystemError) and "without exception set" in str(cause) and process_memory_limit():
            return "no memory for a Python frame"  # which is all that Python 3.11 says of it
        for line in str(cause).splitlines():  # NCCL gives the cause last
            if _OOM.search(line):
                return line
    return None


def locked_memory_message(error: BaseException) -> str | None:
    """NCCL's message if the limit on locked memory caused `error`. It reads like an OOM, but no smaller plan helps."""
    for cause in _causes(error):
        for line in str(cause).splitlines():
            if _LOCKED_MEMORY.search(line):
                return line.strip()
    return None


def oom_is_permanent(message: str) -> bool:
    """Whether this process will go on failing once there is memory again. oneDNN builds no kernel after a failure."""
    return bool(re.search(ONEDNN_OOM, message))


def process_memory_limit() -> int | None:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those behind it. A pipeline schedule wraps what a stage raises."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
