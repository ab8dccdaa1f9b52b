"""A run with every setting resolved, as plain data that the workers receive and a checkpoint stores."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from argonne.checkpoint.format import Origin
from argonne.data.chat.conversations import Conversations
from argonne.data.corpus import Corpus
from argonne.data.loader import Cursor
from argonne.data.readers.tasks import Task
from argonne.data.tokenizer import Tokenizer
from argonne.model.config import ArgonneConfig
from argonne.model.tuning import Tuning
from argonne.planner.hardware import Hardware
from argonne.planner.plan import Plan
from argonne.planner.workload import EditedModel, Workload
from argonne.plugin import Plugin
from argonne.training.divergence import LossScale, SpikeDetector
from argonne.training.recipe import Recipe


@dataclass(frozen=True)
class Intervals:
    """How often to log, evaluate, sample and save, named as the flags are. 0 means never."""

    log_every: int
    eval_every: int
    sample_every: int
    sample_prompt: str
    checkpoint_every: int
    checkpoint_minutes: float
    keep_checkpoints: int
    shard_above: int
    rollback_spikes: bool
    keep_every: int = 0
    log_layers: bool = False
    skip_steps: tuple[str, ...] = ()

    def is_milestone(self, step: int) -> bool:
        return self.keep_every > 0 and step % self.keep_every == 0


@dataclass
class Progress:
    step: int = 0
    updates: int = 0  # the steps that were not skipped
    tokens: int = 0
    labelled_tokens: int = 0
    elapsed_s: float = 0.0
    cursor: Cursor | None = None
    loss_scale: LossScale | None = None
    health: SpikeDetector = field(default_factory=SpikeDetector)
    epoch_zero: float = 0.0  # the step from which --epochs counts, which a branch with other data or batches moves
    worst: dict[str, float] = field(default_factory=dict)  # `loss_max` and `grad_norm_max`, since the last log entry


@dataclass(frozen=True)
class TrainState:
    """What a checkpoint stores for the trainer, as `Header.state`."""

    run_id: str
    recipe: Recipe
    data: Corpus | Conversations
    plan: Plan
    plan_key: str
    progress: Progress


@dataclass(frozen=True)
class Job:
    out: str
    run_id: str
    config: ArgonneConfig
    tokenizer: Tokenizer
    tuning: Tuning
    origin: Origin | None
    data: Corpus | Conversations
    recipe: Recipe
    intervals: Intervals
    hardware: Hardware
    plan: Plan
    plan_key: str  # a stored plan is reused while the devices and the flags that made it are the same
    settings: dict[str, Any]  # config.yaml, which is stored and never consulted
    cache_dir: str | None
    checkpoint: str | None  # the verified one to resume from
    clock_zero: float  # the Unix time at which `elapsed_s` would have been 0
    deadline: float | None  # Unix time
    hang_timeout: float | None
    profile: bool = False
    tasks: tuple[Task, ...] = ()  # whole, so that no worker needs their files or the Hub
    parent: str | None = None  # the checkpoint that this command has branched from
    plugin: Plugin | None = None
    edit: EditedModel | None = None
    pushes_checkpoints: bool = False

    @property
    def folder(self) -> Path:
        return Path(self.out)

    @property
    def work(self) -> Workload:
        recipe = self.recipe
        return Workload(self.config, recipe.block_size, recipe.batch_size, recipe.optimizer, self.tuning, self.edit)

    def with_plan(self, plan: Plan) -> "Job":
        settings = self.settings | {"compile": plan.compile, "cuda_graphs": plan.cuda_graphs}
        return replace(self, plan=plan, settings=settings)


def checkpoint_size(work: Workload) -> int:
    """The bytes of the trained weights, with two moments each under AdamW or one under Muon."""
    return 12 * work.trained - 4 * work.muon_elements
