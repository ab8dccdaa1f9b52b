"""The flags of `train` and `finetune`. They are also the keys of a YAML file, and `fit`'s keywords.

None means not given: then a checkpoint, the preset or the planner decides.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from tyro.conf import arg

from argonne.data.chat.options import ChatOptions
from argonne.data.options import DataOptions
from argonne.model.config import Arch
from argonne.records import Given
from argonne.settings.finetune import TuningOptions
from argonne.settings.flags import Flags, only
from argonne.training.recipe import LrSchedule, OptimizerName

PresetName = Literal["auto", "toy", "10m", "40m", "125m", "350m", "1b", "3b", "7b", "moe-1b", "moe-7b", "argonne-1"]


@dataclass(frozen=True)
class ModelOptions:
    """The model's shape. The preset fills in the rest."""

    arch: Given[Arch] = None
    """classic is GPT-2's design, and modern Llama's. fast reaches a loss sooner than that, but is no stock model."""
    n_layer: Given[int] = None
    """Blocks, each an attention and an MLP."""
    n_head: Given[int] = None
    """Attention heads."""
    n_kv_head: Given[int] = None
    """Key and value heads. It follows a given --n-head."""
    n_embd: Given[int] = None
    """The model's width."""
    mlp_width: Given[int] = None
    """The hidden size of the MLP, or of each expert. It follows a given --n-embd."""
    n_experts: Given[int] = None
    """Experts in each block, in place of its MLP; 0 is a dense model."""
    experts_per_token: Given[int] = None
    """How many of them each token goes to. Default: 2."""
    block_size: Given[int] = None
    """Tokens in a sequence."""
    window: Given[int] = None
    """Sliding-window attention: each token sees this many, counting itself. 0 is the whole context."""
    full_attention_every: Given[int] = None
    """With --window, every so many layers attend to the whole context: 4 gives three windows to each full layer."""
    dropout: Given[float] = None
    """The dropout probability."""
    tie_embeddings: Given[bool] = None
    """Use one matrix for the embedding and the head."""
    embedding_norm: Given[bool] = None
    """Scale each token's embedding to an RMS of 1. An export has that folded in."""
    qk_norm: Given[bool] = None
    """Normalise each head's queries and keys."""
    zero_init: Given[bool] = None
    """Start each sublayer's output projection at zero."""
    small_head_init: Given[bool] = None
    """Start the final norm's weight at 192 / width, if that is below 1, so that the first loss is about ln(vocab)."""
    rope_theta: Given[float] = None
    """The base of the rotary positions."""


@dataclass(frozen=True)
class OptimizationOptions:
    """The run ends at the first of --steps, --epochs and --tokens."""

    steps: Given[int] = None
    """Optimizer steps."""
    epochs: Given[float] = None
    """Passes over the data."""
    tokens: Given[int] = None
    """Tokens to train on, such as 20B."""
    batch_size: Given[int] = None
    """Sequences in one optimizer step, over all workers."""
    batch_tokens: Given[int] = None
    """The batch in tokens instead, such as 0.5M. It is rounded to whole sequences."""
    optimizer: Given[OptimizerName] = None
    """Muon trains the blocks' matrices, and AdamW the rest."""
    lr: Given[float] = None
    """The peak learning rate. By default it follows from the width, the batch and the length."""
    embedding_lr: Given[float] = None
    """The peak learning rate of the embeddings, and so of a tied head. By default a multiple of --lr."""
    lr_schedule: Given[LrSchedule] = None
    """wsd is warmup-stable-decay."""
    warmup_steps: Given[int] = None
    """Default: a tenth of the steps, up to a limit that grows with the width."""
    decay_share: Given[float] = None
    """The share of the steps over which wsd decays."""
    min_lr_share: Given[float] = None
    """Where the decay ends, as a share of --lr."""
    weight_decay: Given[float] = None
    """Biases and norms have none."""
    beta1: Given[float] = None
    """AdamW's first beta, and Muon's momentum."""
    beta2: Given[float] = None
    """AdamW's second beta."""
    grad_clip: Given[float] = None
    """The largest gradient norm; 0 is no clipping."""
    z_loss: Given[float] = None
    """Add this times the square of the logits' log-sum-exp to the loss, such as 1e-4."""
    seed: Given[int] = None
    """Seeds the initial weights, the data's order and dropout. Default: 0."""


@dataclass(frozen=True)
class MachineOptions:
    """These change speed and memory, not the result. The planner chooses what you don't."""

    device: Given[str] = None
    """auto, cpu, cuda or cuda:N."""
    workers: Given[int] = None
    """By default every GPU; on a CPU, the product of the degrees."""
    pp: Given[int] = None
    """Pipeline-parallel degree: the workers in one pipeline."""
    dp: Given[int] = None
    """Data-parallel degree: the replicas of that pipeline."""
    tp: Given[int] = None
    """Tensor-parallel degree: the workers that split each matrix."""
    cp: Given[int] = None
    """Context-parallel degree: the workers that split each sequence."""
    ep: Given[int] = None
    """Expert-parallel degree: the workers of a stage that split its experts."""
    fsdp: Given[bool] = None
    """Shard the weights and the optimizer's state over the replicas."""
    fsdp_group: Given[int] = None
    """With FSDP, shard within groups of this many replicas, and replicate across the groups."""
    pp_schedule: Given[Literal["auto", "gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v"]] = None
    """The order in which a pipeline runs its micro-batches."""
    micro_batch_size: Given[int] = None
    """Sequences that a worker runs at once."""
    activation_checkpointing: Given[bool] = None
    """Save only each attention's and MLP's input, and recompute the rest."""
    threads: Given[int] = None
    """CPU threads for each worker."""
    precision: Given[Literal["auto", "fp32", "bf16", "fp16", "fp8"]] = None
    """auto is bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU. fp8 is for the blocks' matmuls."""
    compile: Given[bool] = None
    """Use torch.compile. By default, if the run is long enough to repay it."""
    cuda_graphs: Given[bool] = None
    """Replay each stage and the optimizer's step as CUDA graphs. By default, wherever they apply and fit."""
    deterministic: Given[bool] = None
    """Use only kernels that repeat bit for bit, so that runs and resumes on a GPU do. They are slower."""
    network: Annotated[Given[float], arg(metavar="GBIT")] = None
    """For the planner: each GPU's share of its node's network, in Gbit/s. By default what is usual for the GPU."""
    gpus_per_node: Given[int] = None
    """For the planner: the GPUs in one node. By default those that are found, and with --hardware 8."""


@dataclass(frozen=True)
class IntervalOptions:
    """In steps; 0 is never. The last step is always evaluated and saved."""

    log_every: Given[int] = None
    """Write an entry to metrics.jsonl."""
    log_layers: Given[bool] = None
    """Add each block's weight, gradient and update norms and its output's RMS to each entry."""
    eval_every: Given[int] = None
    """Score the validation data, and the --eval-tasks."""
    eval_tasks: Annotated[Given[tuple[str, ...]], arg(metavar="TASK...")] = None
    """Benchmarks: a name such as hellaswag or piqa, NAME=FILE, or a file of query, choices and gold."""
    sample_every: Given[int] = None
    """Print a sample."""
    sample_prompt: Given[str] = None
    """What the samples start from."""
    checkpoint_every: Given[int] = None
    """Save a checkpoint."""
    checkpoint_minutes: Given[float] = None
    """Also save at least this often. Default: 15."""
    keep_checkpoints: Given[int] = None
    """How many of the newest to keep, beside the best; 0 keeps all. Default: 3."""
    keep_every: Given[int] = None
    """Save a checkpoint that is never pruned."""
    shard_above: Given[int] = None
    """A checkpoint of more bytes than this stays a folder of shards. Default: 8G."""
    rollback_spikes: Given[bool] = None
    """Roll back after a lasting loss spike, rather than only warn."""
    skip_steps: Annotated[Given[tuple[str, ...]], arg(metavar="FIRST-LAST...")] = None
    """Pass over these steps' batches, such as 154-157. The other steps keep theirs."""


@dataclass(frozen=True)
class SupervisionOptions:
    """Time limits, restarts, trackers and uploads."""

    time_limit: Annotated[Given[str], arg(metavar="TIME")] = None
    """Save and stop within this long, such as 3h50m. Default: SLURM's end time."""
    hang_timeout: Given[float] = None
    """Seconds without a step before a restart. Default: 600, or ten slow steps."""
    max_restarts: Given[int] = None
    """Restarts after failures, with no new checkpoint between them. Default: 3."""
    on_exit: Annotated[Given[str], arg(metavar="COMMAND")] = None
    """A shell command to run at any end, with ARGONNE_STATUS in its environment."""
    track: Annotated[Given[tuple[Literal["tensorboard", "wandb"], ...]], arg(metavar="NAME...")] = None
    """Also log to tensorboard, wandb or both."""
    push_to_hub: Annotated[Given[str], arg(metavar="REPO")] = None
    """Upload the final model to this repository."""
    push_checkpoints: Annotated[Given[str], arg(metavar="BRANCH")] = None
    """Upload each checkpoint too, to this branch."""
    public: Given[bool] = None
    """Make a new repository public."""


@dataclass(frozen=True)
class RunOptions:
    """The run's folder, its config file, where it starts, and dry runs."""

    out: Annotated[Given[str], arg(metavar="DIR")] = None
    """The run's folder. The same command again resumes it."""
    config: Annotated[Given[str], arg(metavar="FILE")] = None
    """A YAML file of these flags. It overrides the preset, and flags override it."""
    branch_from: Annotated[Given[str], arg(metavar="CHECKPOINT")] = None
    """Go on from another run's weights, optimizer, step and place in the data. What you don't give is that run's."""
    yarn: Given[bool] = None
    """Use YaRN for a --block-size beyond the starting model's context. On by default in a branch."""
    plugin: Annotated[Given[str], arg(metavar="FILE")] = None
    """A Python file that defines edit_model, make_optimizer or on_step."""
    plugin_args: Annotated[Given[tuple[str, ...]], arg(metavar="KEY=VALUE...")] = None
    """Keywords for the plugin's functions. They are stored with the run."""
    revision: Given[str] = None
    """The branch, tag or commit of a starting model on the Hub."""
    dry_run: Given[bool] = None
    """Prepare the data and print the plan, but train nothing."""
    hardware: Given[str] = None
    """With --dry-run, plan for other hardware, such as 8xA100-40GB."""
    json: Given[bool] = None
    """With --dry-run, print the plan as JSON."""
    profile: Given[bool] = None
    """Write a torch profiler trace of three steps to profile/ in the run's folder."""


@dataclass(frozen=True)
class SharedOptions:
    run: RunOptions
    text: DataOptions
    architecture: ModelOptions
    optimization: OptimizationOptions
    machine: MachineOptions
    intervals: IntervalOptions
    supervision: SupervisionOptions
    method: TuningOptions


@dataclass(frozen=True)
class TrainOptions(SharedOptions):
    """Pretrain a GPT on text. Only --data is needed: python -m argonne.train --data 'data/*.arrow'"""

    preset: Given[PresetName] = None
    """A model with its recipe. Default: auto, which fits both to the text and the hardware."""
    init_from: Annotated[Given[str], arg(metavar="MODEL")] = None
    """Start from this model's weights and tokenizer: a checkpoint, a run, a Hugging Face folder or a Hub id."""


@dataclass(frozen=True)
class FinetuneOptions(SharedOptions):
    """Fine-tune a model on conversations: python -m argonne.finetune --model pretrained --data chat.jsonl"""

    conversations: ChatOptions
    model: Annotated[Given[str], arg(metavar="MODEL")] = None
    """A checkpoint, a run, a Hugging Face folder or a Hub id."""


def sources_of(flags: Flags) -> Flags:
    """The flags that name a run's starting point and its data, which config.yaml stores as they were given."""
    names = "preset", "init_from", "model", "revision", "branch_from", "yarn"
    starts = {name: flags[name] for name in names if name in flags}
    return starts | only(DataOptions, flags) | only(ChatOptions, flags) | only(TuningOptions, flags)
