"""Noticing that another rank has died. NCCL would wait for it, and no launcher need be there to end the wait."""

import contextlib
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from argonne.parallel.control import ControlGroup

_GRACE_SECONDS = 10  # for this rank to fail by itself, with a better message
_DONE = 1
_LOST = 2


class PeerWatch:
    """The ranks form a binary tree over gloo, and each waits for one word from each neighbour.

    A dead process's sockets close, which its neighbours see at once and pass on. A slow or stopped one is left alone.
    """

    def __init__(self, control: ControlGroup, on_loss: Callable[[], None]) -> None:
        """Every rank must make one. `on_loss` is called in another thread, unless `close` comes first."""
        self._group = control.for_another_thread().group
        self._on_loss = on_loss
        rank = control.rank
        tree = ((rank - 1) // 2, 2 * rank + 1, 2 * rank + 2)  # its parent and its children
        self._neighbours = [other for other in tree if 0 <= other < control.size]
        self._has_spoken = threading.Lock()
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=self._listen, args=[n], daemon=True) for n in self._neighbours]
        for thread in self._threads:
            thread.start()

    def close(self, failed: bool) -> None:
        """After a clean end this waits for the neighbours to end too. A failure is a loss to all the others."""
        self._closed.set()
        self._tell(_LOST if failed else _DONE)
        timeout = _GRACE_SECONDS if failed else None
        for thread in self._threads:
            thread.join(timeout)

    def _listen(self, neighbour: int) -> None:
        word = torch.tensor([_LOST])
        with contextlib.suppress(RuntimeError):
            dist.recv(word, neighbour, self._group)
        if word.item() == _LOST and self._tell(_LOST) and not self._closed.wait(_GRACE_SECONDS):
            self._on_loss()

    def _tell(self, word: int) -> bool:
        """Returns False if the neighbours have had their one word already."""
        if not self._has_spoken.acquire(blocking=False):
            return False
        for neighbour in self._neighbours:
            with contextlib.suppress(RuntimeError):  # it is the one that died
                dist.send(torch.tensor([word]), neighbour, self._group)
        return True
