"""Calling the Hugging Face Hub's client: within a time limit, quietly, and with its errors in one line."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from argonne.errors import first_line

T = TypeVar("T")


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


def failure_of(seconds: float, call: Callable[[], object]) -> Exception | None:
    """The exception that `within(seconds, call)` raises, or None if it succeeds."""
    try:
        within(seconds, call)
    except Exception as error:  # the client's transport, and with it the errors' class, differs between versions
        return error
    return None


def reason(error: BaseException) -> str:
    """The error's cause in one line."""
    while error.__cause__ is not None and type(error) is RuntimeError:  # "Error while uploading", which wraps the cause
        error = error.__cause__
    words = getattr(error, "server_message", None) or str(error)
    return first_line(words).rstrip(".") or type(error).__name__


@contextmanager
def quiet(bars: bool = False) -> Iterator[None]:
    """Suppress the client's warnings and retry notices, and its progress bars unless `bars`."""
    from huggingface_hub import utils

    logger = logging.getLogger("huggingface_hub")
    with ExitStack() as restore:
        if logger.level != logging.ERROR:  # else another thread is in here, and will restore it
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if not (bars or utils.are_progress_bars_disabled() or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ):
            utils.disable_progress_bars()
            restore.callback(utils.enable_progress_bars)
        yield
