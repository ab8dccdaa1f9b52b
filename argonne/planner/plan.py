"""How a step is laid out on the devices. A plan changes speed and memory, never the result."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from argonne.console import plural

Schedule = Literal["gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v"]
Precision = Literal["fp32", "bf16", "fp16", "fp8"]

DEGREES = ("pp", "dp", "tp", "cp", "ep")


@dataclass(frozen=True)
class Plan:
    """The ranks form a [pp, dp, cp, tp] grid, so that those that communicate the most share a node."""

    pp: int
    dp: int
    fsdp: bool
    schedule: Schedule
    cuts: tuple[int, ...]  # stage s holds the parts from cuts[s] up to cuts[s + 1]
    micro_batch_size: int
    micro_batches: int  # in one run of the schedule
    activation_checkpointing: bool
    device: Literal["cpu", "cuda"]
    threads: int
    precision: Precision
    compile: bool
    cuda_graphs: bool = False
    deterministic: bool = False
    tp: int = 1
    cp: int = 1
    ep: int = 1  # takes no workers of its own: each `ep` consecutive ranks of a stage share the experts among them
    fsdp_group: int | None = None  # FSDP shards within so many consecutive replicas of the dp x cp. None is all

    @property
    def workers(self) -> int:
        return self.pp * self.ranks_per_stage

    @property
    def ranks_per_stage(self) -> int:
        return self.replicas * self.tp

    @property
    def replicas(self) -> int:
        """The ranks that hold the same weights."""
        return self.dp * self.cp

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def itemsize(self) -> int:
        """The bytes in an element of the compute dtype."""
        return 4 if self.precision == "fp32" else 2

    @property
    def ends_share_rank(self) -> bool:
        """Whether one rank has both the embedding and the head."""
        return self.pp == 1 or self.schedule == "zero-bubble-v"

    @property
    def stages(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(self.cuts)]

    @property
    def fsdp_shards(self) -> int:
        """The replicas that share one copy of the weights."""
        return (self.fsdp_group or self.replicas) if self.fsdp else 1

    @property
    def state_shards(self) -> int:
        """The ranks of a stage that divide one copy of its optimizer's state."""
        return self.fsdp_shards * self.tp if self.fsdp else self.ranks_per_stage

    @property
    def splits_backward(self) -> bool:
        """Whether the weights' gradients are deferred. That takes `FusedLinear`, which FSDP can't use."""
        return is_zero_bubble(self.schedule) and not self.fsdp

    def rank_of_stage(self, stage: int) -> int:
        """The pipeline rank that runs a stage."""
        return stage_ranks(self.schedule, self.pp)[stage]

    def stages_of(self, pp_rank: int) -> list[int]:
        """The stages that a pipeline rank runs, in the order of the forward pass."""
        return [stage for stage, rank in enumerate(stage_ranks(self.schedule, self.pp)) if rank == pp_rank]

    def accumulation_steps(self, batch_size: int) -> int:
        """How often the schedule runs for one optimizer step."""
        return -(-batch_size // (self.dp * self.micro_batches * self.micro_batch_size))

    def smaller(self) -> "Plan | None":
        """The next plan to try when this one runs out of memory."""
        if (size := self.micro_batch_size) > 1:  # a divisor, so that the batch needs no more padding
            divisor = max(n for n in range(1, size // 2 + 1) if size % n == 0)
            return replace(self, micro_batch_size=divisor if 4 * divisor > size else size // 2)
        if self.cuda_graphs:  # their memory pools are reserved for good
            return replace(self, cuda_graphs=False)
        if not self.activation_checkpointing:
            return replace(self, activation_checkpointing=True)
        if self.micro_batches > self.pp:
            return replace(self, micro_batches=self.pp)
        return None

    def describe_layout(self) -> str:
        layout = f"{self.pp} stages under {self.schedule}" if self.pp > 1 else "1 stage"
        if self.dp > 1:
            layout += f" x {self.dp} {'FSDP replicas' if self.fsdp else 'replicas'}"
        layout += "".join(f" x {axis} {degree}" for axis, degree in (("cp", self.cp), ("tp", self.tp)) if degree > 1)
        layout += " with FSDP" if self.fsdp and self.dp == 1 else ""
        if self.fsdp and self.fsdp_shards < self.replicas:
            layout += f", sharded in groups of {self.fsdp_group}"
        return layout + (f", ep {self.ep}" if self.ep > 1 else "")

    def describe(self) -> str:
        words = [self.describe_layout(), self.describe_micro_batches(), self.precision]
        words += ["compiled"] if self.compile else []
        words += ["deterministic"] if self.deterministic else []
        words += [f"{plural(self.threads, 'thread')} per worker"] if self.device == "cpu" else []
        return ", ".join(words)

    def describe_micro_batches(self) -> str:
        text = f"micro-batch {self.micro_batch_size}" + (
            f", {self.micro_batches} micro-batches per schedule" if self.pp > 1 else ""
        )
        if self.on_gpu:
            text += ", CUDA graphs" if self.cuda_graphs else ", no CUDA graphs"
        return text + (", activation checkpointing" if self.activation_checkpointing else "")


def stages_per_worker(schedule: Schedule) -> int:
    return 1 if schedule in ("gpipe", "1f1b") else 2


def is_zero_bubble(schedule: Schedule) -> bool:
    return schedule in ("zero-bubble", "zero-bubble-v")


def stage_ranks(schedule: Schedule, pp: int) -> list[int]:
    """Each stage's pipeline rank. A V goes down the ranks and comes back, and the other schedules go round."""
    ranks = list(range(pp))
    return ranks + ranks[::-1] if schedule == "zero-bubble-v" else ranks * stages_per_worker(schedule)


def runs_in_rounds(schedule: Schedule) -> bool:
    """Whether the micro-batches must divide into equal rounds of at least one for each rank."""
    return schedule in ("interleaved", "zero-bubble")


def runnable_count(schedule: Schedule, pp: int, micro_batches: int) -> int:
    """Round `micro_batches` up to a count that torch's schedule accepts."""
    count = micro_batches if schedule == "gpipe" else max(micro_batches, pp)
    while runs_in_rounds(schedule) and count % (count // pp):
        count += 1
    return count
