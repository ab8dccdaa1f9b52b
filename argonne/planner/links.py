"""How long a collective takes, over a node's own links and over the network between nodes."""

import math
from typing import Literal, NamedTuple

from argonne.planner.hardware import Hardware

Operation = Literal["all_gather", "reduce_scatter", "all_reduce", "reduce", "broadcast", "all_to_all", "send"]

_NODE_EFFICIENCY = 0.7  # the share of a data sheet's bandwidth that NCCL reaches. Assumed, as are the next two
_NETWORK_EFFICIENCY = 0.8
_HOP = 2e-6  # seconds that each further GPU adds to a ring's latency


class Collective(NamedTuple):
    """Calls that one rank makes on a group of `ranks`, whose members are `stride` apart."""

    operation: Operation
    bytes: float  # in all the calls together: an all-gather's outputs, and any other operation's inputs
    ranks: int
    stride: int = 1
    calls: float = 1


class Links(NamedTuple):
    node: float  # bytes/s from a worker to another in its node
    network: float  # bytes/s from a worker to one in another node
    per_node: int  # workers
    workers: int
    latency: float  # seconds, of a message
    hop: float

    def seconds(self, *collectives: Collective) -> float:
        """The time for these, one after another. A group of one rank takes none."""
        return sum(self._seconds(collective) for collective in collectives if collective.ranks > 1)

    def send_seconds(self, size: float, source: int, destination: int) -> float:
        if source == destination:
            return 0.0
        same_node = source // self.per_node == destination // self.per_node
        return self.latency + size / (self.node if same_node else self.network)

    def _seconds(self, collective: Collective) -> float:
        operation, size, ranks, stride, calls = collective
        local = self._members_in_a_node(ranks, stride)
        if operation == "all_to_all":
            inside = size * (local - 1) / ranks / self.node
            outside = size * (ranks - local) / ranks / self.network
            return calls * self.latency + max(inside, outside)
        # NCCL runs several rings at once, and each leaves the node by another member's network card.
        bandwidth = self.node if local == ranks else min(self.node, local * self.network)
        sent = size if operation in ("reduce", "broadcast") else size * (ranks - 1) / ranks
        laps = 2 if operation == "all_reduce" else 1
        return calls * (self.latency + laps * (ranks - 2) * self.hop) + laps * sent / bandwidth

    def _members_in_a_node(self, ranks: int, stride: int) -> int:
        """The fewest members that such a group has in any of its nodes."""
        if self.workers <= self.per_node:
            return ranks
        return max(1, math.gcd(ranks * stride, self.per_node) // stride)


def links_of(hardware: Hardware, workers: int) -> Links:
    if hardware.kind == "cpu":
        return Links(1.5e9, 1.5e9, workers, workers, 2e-4, 0.0)
    node = _NODE_EFFICIENCY * hardware.planned_gpu.link
    network = _NETWORK_EFFICIENCY * hardware.network_gigabits * 1e9 / 8
    return Links(node, min(node, network), hardware.per_node, workers, 3e-5, _HOP)
