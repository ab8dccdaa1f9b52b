"""The group over which ranks exchange flags and objects. It uses gloo, so a long wait can't trip NCCL's watchdog."""

import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from argonne.console import format_duration
from argonne.errors import RunFailed, UserError, first_line

T = TypeVar("T")

_TIMEOUT = timedelta(days=30)  # hangs are noticed by heartbeat, and preparing data takes as long as it takes


@dataclass(frozen=True)
class ControlGroup:
    """Every rank must make each of these calls, in the same order. A single rank needs no process group."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def barrier(self) -> None:
        self.all_reduce_max([0])

    def all_gather_object(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast_object(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.group)
        return box[0]

    def broadcast_items(self, items: Iterator[T]) -> Iterator[T]:
        """Yield rank 0's items on every rank, and raise its UserError. The other ranks' iterators are never started."""
        return self._relay(items, self.broadcast_object)

    def scatter_items(self, items: Iterator[list[T]]) -> Iterator[T]:
        """The same, where each of rank 0's items is a list with a value for each rank."""

        def scatter(item: Any) -> Any:
            box = [None]
            values = item if isinstance(item, list) else [item] * self.size
            dist.scatter_object_list(box, values, 0, self.group)
            return box[0]

        return self._relay(items, scatter)

    def _relay(self, items: Iterator, send: Callable) -> Iterator:
        while True:
            try:
                item = next(items, None) if self.rank == 0 else None
            except UserError as error:
                item = error
            item = send(item)
            if item is None:
                return
            if isinstance(item, UserError):
                raise item
            yield item

    def for_another_thread(self) -> "ControlGroup":
        if self.size == 1:
            return self
        return ControlGroup(self.rank, self.size, dist.new_group(timeout=_TIMEOUT, backend="gloo"))


def init_local(rank: int, size: int, port: int, listener: int | None) -> ControlGroup:
    """Rendezvous on the supervisor's loopback socket, which rank 0 inherits as `listener`."""
    if size == 1:
        return ControlGroup()
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, _TIMEOUT, master_listen_fd=listener)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    return ControlGroup(rank, size)


def init_cluster(rank: int, size: int, seconds: float) -> ControlGroup:
    """Rendezvous at MASTER_ADDR and MASTER_PORT. Each wait for the other ranks ends after `seconds`."""
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ.get("MASTER_PORT", 29500))
    timeout = timedelta(seconds=seconds)
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store: dist.Store = dist.TCPStore(host, port, size, serves, timeout, wait_for_workers=False, multi_tenant=True)
        store = dist.PrefixStore(_roll_call(store, rank, size, seconds), store)
    except dist.DistError as error:
        what = "can't listen" if serves else "got no answer from rank 0"
        raise RunFailed(
            f"rank {rank} {what} at {host}:{port} ({first_line(error)}). See rank 0's output, and check MASTER_ADDR "
            "and MASTER_PORT."
        ) from error
    try:
        store.set(f"address/{rank}", _own_address(host))
        addresses = [address.decode() for address in store.multi_get([f"address/{n}" for n in range(size)])]
        if interface := _interface(addresses, rank):  # gloo would take the host name's, which may be 127.0.1.1
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    except (RuntimeError, OSError) as error:
        raise RunFailed(
            f"rank {rank} can't connect to the other ranks ({first_line(error)}). Set GLOO_SOCKET_IFNAME to an "
            "interface over which the nodes reach each other."
        ) from error
    return ControlGroup(rank, size, dist.new_group(timeout=_TIMEOUT, backend="gloo"))


def _roll_call(store: dist.Store, rank: int, size: int, seconds: float) -> str:
    """Wait for every rank. Returns a store prefix that they agree on, and that no earlier restart has used.

    torchrun's store outlives a restart, with the dead workers' addresses in it, and nodes count restarts separately.
    So rank 0 draws the prefix, and sends it to each other rank under a key that this other rank drew.
    """
    mine = uuid.uuid4().hex
    if rank > 0:
        store.set(f"argonne/asking/{rank}", mine)
        name = store.get(f"argonne/answer/{mine}").decode()
        store.set(f"argonne/{name}/heard/{rank}", "")
        store.wait([f"argonne/{name}/complete"], timedelta(seconds=2 * seconds))  # rank 0 is to give up first
        return name
    missing = list(range(1, size))
    deadline = time.monotonic() + seconds
    while missing := [other for other in missing if not store.check([f"argonne/{mine}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise RunFailed(
                f"{len(missing)} of {size} ranks did not join within {format_duration(seconds)}: "
                f"{', '.join(map(str, missing))}. Check that the launcher started them, and that they can reach "
                "MASTER_ADDR. If they are only slow to start, raise --hang-timeout."
            )
        for other in missing:
            asking = f"argonne/asking/{other}"
            if store.check([asking]):
                store.set(f"argonne/answer/{store.get(asking).decode()}", mine)
        time.sleep(0.05)
    store.set(f"argonne/{mine}/complete", "")
    return mine


def _own_address(peer: str) -> str:
    """The address from which this host reaches `peer`. Connecting a UDP socket only looks the route up."""
    family, kind, _, _, address = min(socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM))  # IPv4 sorts first
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _interface(addresses: Sequence[str], rank: int) -> str | None:
    """This rank's network interface, given the address from which each rank reaches MASTER_ADDR.

    The master's own host may reach it over loopback. It then takes its route to a rank on another host.
    """
    own = addresses[rank]
    remote = [address for address in addresses if not ip_address(address).is_loopback]
    if remote and ip_address(own).is_loopback:
        own = _own_address(remote[0])
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return name
    return None


def destroy_groups(control: ControlGroup) -> None:
    """Call this only after a clean end. A failed worker exits without this, since its peers would never answer."""
    if dist.is_initialized():
        control.barrier()
        dist.destroy_process_group()
