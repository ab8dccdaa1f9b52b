"""What each part of a model costs in time and memory. The parts are the embedding, the sublayers and the head."""

import math
from typing import NamedTuple

import numpy as np

from argonne.model.config import ArgonneConfig, chunk_rows, cpu_blocks, uses_blockwise_attention
from argonne.planner.hardware import Hardware
from argonne.planner.links import Collective, Links, links_of
from argonne.planner.plan import Plan, Precision
from argonne.planner.workload import Kind, Part, Workload, mean_keys, uses_muon

# From an H200. A graph's replay is bound by its kernels' own latency, and fp8's gain is net of quantizing.
_EAGER_HOST_COST = 1.2  # an eager sublayer's launch overhead, over a compiled one's
_GRAPHED_SUBLAYER = 4.3e-4  # the least seconds that a compiled sublayer's forward and backward take in a graph
_OPTIMIZER_HOST_COST = 6e-4  # seconds for each part, without a graph
_FP8_MATMUL_TIME = 0.68  # relative to bf16, without the memory traffic of quantizing
_DIAGONAL = 200  # the causal mask's diagonal blocks cost as much as this many more tokens of context
_MUON_CHUNK_BYTES = 2**25  # of fp32 matrices that one replica orthogonalises at once
MUON_ROUND_BYTES = 2**30  # of those that one owner receives in one all-to-all
_EXPERT_LAUNCH = 1e-5  # seconds to launch one expert's matmul, where grouped_mm loops over them. Assumed
_EP_IMBALANCE = 1.25  # the tokens of the busiest rank of an expert-parallel group, over the mean. Assumed


class Speeds(NamedTuple):
    """The throughput and latency that one worker's device achieves."""

    matmul: float  # FLOP/s
    attention: float  # FLOP/s
    memory: float  # bytes/s, in element-wise kernels
    launch: float  # seconds that the host takes to launch a sublayer, forward and backward, without CUDA graphs
    half_rate_rows: float  # a matmul with this many rows runs at half of its best rate
    half_rate_width: float  # and likewise one this wide
    links: Links
    loops_over_experts: bool = False  # on a GPU, with a host sync each time


def speeds_of(hardware: Hardware, precision: Precision, threads: int, workers: int, measured: float | None) -> Speeds:
    """Nominal speeds, or on a CPU ones scaled to the `measured` FLOP/s of a thread."""
    links = links_of(hardware, workers)
    if hardware.kind == "cuda":
        gpu = hardware.planned_gpu
        peak = gpu.flops / (8 if precision == "fp32" else 1)
        loops = not has_grouped_kernel(hardware, precision)
        return Speeds(0.75 * peak, 0.35 * peak, 0.8 * gpu.bandwidth, 1.9e-3, 256, 200, links, loops)
    cores = min(threads, hardware.cores / workers)
    gain = cores if cores <= 1 else cores**0.8
    best = measured or {"fp32": 81e9, "bf16": 215e9 if hardware.bf16 else 1e9, "fp16": 1e9, "fp8": 1e9}[precision]
    rate = best * (1 if workers == 1 else 0.91)  # workers share the cache
    launch, rows = (6e-4, 16) if precision == "fp32" else (1.2e-3, 56)  # oneDNN's matmuls take longer to start
    return Speeds(rate * gain, 0.6 * rate * gain, 25e9 * gain, launch, rows, 40, links)


def has_grouped_kernel(hardware: Hardware, precision: Precision) -> bool:
    return precision in ("bf16", "fp8") and hardware.gpu is not None and hardware.gpu.grouped_mm


class Costs(NamedTuple):
    """Arrays with an entry for each part. Seconds and activations are for one micro-batch."""

    forward: np.ndarray  # seconds
    backward: np.ndarray  # seconds, for the input's gradient
    wgrad: np.ndarray  # seconds, for the weights' gradients
    update: np.ndarray  # seconds, for the optimizer's step
    state_bytes: np.ndarray  # bytes of weights, gradients and optimizer state
    activations: np.ndarray  # bytes kept from forward to backward
    scratch: np.ndarray  # bytes of temporaries while the part runs
    deferred: np.ndarray  # bytes beyond the activations that its weights' gradients read, if they are deferred

    @property
    def passes(self) -> np.ndarray:
        """The seconds of the forward and the whole backward pass."""
        return self.forward + self.backward + self.wgrad


class Shard(NamedTuple):
    """What one rank has of a part, before ZeRO-1 or FSDP."""

    part: Part
    replicas: int  # the ranks that hold the same weights
    tokens: float  # how many of a micro-batch's tokens this rank processes
    stride: int  # how far apart the replicas' ranks are
    shards: int  # the replicas that divide the optimizer's state, and under FSDP the weights


def shard_of(work: Workload, part: Part, plan: Plan) -> Shard:
    config = work.config
    tokens = plan.micro_batch_size * work.block_size / plan.cp
    if part.experts:  # tp leaves them whole, and gives each rank a chunk of the sequence
        split = part.experts
        degree = plan.ep
        tokens *= (_EP_IMBALANCE if plan.ep > 1 else 1) / plan.tp
    else:
        split = part.matrices + part.tables or part.parameters
        degree = plan.tp
        if part.kind == "attention" and config.n_kv_head % plan.tp:  # every rank has all the keys and values
            split -= 2 * config.n_kv_head * config.head_dim * config.n_embd + part.tables
    if degree > 1:
        held = 1 - split * (1 - 1 / degree) / part.parameters
        counts = ("matrices", "trained_matrices", "parameters", "trained", *(() if part.experts else ("active",)))
        part = part._replace(**{name: round(held * getattr(part, name)) for name in counts})
    return Shard(part, plan.ranks_per_stage // degree, tokens, degree, plan.state_shards // degree)


def distinct_costs(work: Workload, plan: Plan, speeds: Speeds) -> np.ndarray:
    """A row for each field of `Costs`, and a column for each distinct part."""
    columns = []
    for part in work.distinct_parts:
        shard = shard_of(work, part, plan)
        seconds = *_pass_seconds(work, shard, plan, speeds), _update_seconds(work, shard, plan, speeds)
        columns.append((*seconds, *_bytes(work, shard, plan), _deferred_bytes(work.config, shard, plan)))
    return np.array(columns).T


def _pass_seconds(work: Workload, shard: Shard, plan: Plan, speeds: Speeds) -> tuple[float, float, float]:
    config = work.config
    part = shard.part
    tokens = shard.tokens
    matmuls = config.n_experts / plan.ep / config.experts_per_token if part.experts else 1  # that share the tokens
    rows = tokens + matmuls * speeds.half_rate_rows
    per_weight = 2 * rows * (1 + speeds.half_rate_width / config.n_embd) / speeds.matmul
    skips_masked = plan.on_gpu or uses_blockwise_attention(work.block_size, bf16=plan.itemsize == 2)
    keys = mean_keys(work.block_size, part.window if skips_masked else None)
    square = 2 * (2 * keys + _DIAGONAL) * config.n_head * config.head_dim if part.kind == "attention" else 0
    attention = tokens * square / plan.tp / speeds.attention
    moved = part.saved * _saved_by_rank(config, part, plan) * (2.0 if plan.compile else 4.0)
    if part.kind == "head":
        moved += config.vocab_size / plan.tp * (4 if plan.compile else 12)
    quantized = 0.0
    if plan.precision == "fp8" and plan.on_gpu and part.is_sublayer and not part.experts:
        per_weight *= 1 - (1 - _FP8_MATMUL_TIME) * part.trained_matrices / max(part.matrices, 1)
        moved *= 1.5 if plan.compile else 4
        if plan.fsdp:  # each use reads the gathered bf16 weights for their scale, and again to write fp8
            quantized = (5 if plan.compile else 20) * part.trained_matrices / speeds.memory
    elementwise = tokens * moved / speeds.memory
    waiting = speeds.links.seconds(*axis_collectives(config, shard, plan))
    if part.experts and plan.ep > 1:  # the host waits for the all-to-alls' sizes
        waiting += speeds.launch / 4

    matmul = part.active * per_weight
    wgrad_matmul = part.trained_active * per_weight
    if part.experts and speeds.loops_over_experts:  # the host reads the counts, so it can't run ahead of the device
        launches = 3 * config.n_experts / plan.ep * _EXPERT_LAUNCH
        matmul = max(matmul, launches)
        wgrad_matmul = max(wgrad_matmul, launches * (part.trained_matrices > 0))
        waiting += speeds.launch / 2

    forward = matmul + attention + elementwise + quantized + waiting
    backward = matmul + 2.5 * attention + 1.5 * elementwise + quantized + waiting
    wgrad = wgrad_matmul + 12 * part.trained / speeds.memory
    if part.kind == "head":  # it computes its gradients in the forward pass
        forward, backward, wgrad = forward + backward + wgrad, 0.0, 0.0
    elif plan.activation_checkpointing:
        backward += forward
    if plan.on_gpu:  # the host runs ahead of the device, unless it is the slower
        host = (_GRAPHED_SUBLAYER if plan.cuda_graphs else speeds.launch) * (1 if plan.compile else _EAGER_HOST_COST)
        slowdown = max(1.0, host / (forward + backward + wgrad + 1e-9)) if part.is_sublayer else 1.0
        forward, backward, wgrad = forward * slowdown, backward * slowdown, wgrad * slowdown
    else:
        forward, backward = forward + speeds.launch / 2, backward + speeds.launch / 2
    return forward, backward, wgrad


def _update_seconds(work: Workload, shard: Shard, plan: Plan, speeds: Speeds) -> float:
    config = work.config
    part = shard.part
    update = 40 * part.trained / speeds.memory / shard.shards
    if uses_muon(work, part):
        owners: float = shard.shards
        if not part.experts:  # a matrix has one owner, so ranks are idle if there are too few to go round
            owners = min(owners, max(1, work.muon_elements / plan.pp / plan.tp / max(work.matrix_sizes)))
        short_side = min(config.n_embd, config.mlp_width) if part.experts else config.n_embd
        update += 26 * short_side * part.trained_matrices / speeds.matmul / owners
    if plan.on_gpu and not plan.cuda_graphs:
        update = max(update, _OPTIMIZER_HOST_COST / (1 if plan.fsdp else shard.replicas))
    return update


def axis_collectives(config: ArgonneConfig, shard: Shard, plan: Plan) -> list[Collective]:
    """The collectives of tp, cp and ep in a part's forward pass. Its backward pass mirrors them, and none overlaps."""
    kind = shard.part.kind
    hidden = shard.tokens * config.n_embd * plan.itemsize
    if shard.part.experts:  # to the experts and back
        return [Collective("all_to_all", 2 * config.experts_per_token * hidden, plan.ep, calls=2)]
    collectives = []
    if plan.tp > 1 and kind != "embedding":
        collectives.append(Collective("all_gather", hidden, plan.tp))
    if plan.tp > 1 and kind != "head":
        collectives.append(Collective("reduce_scatter", hidden, plan.tp))
    if plan.tp > 1 and kind == "attention" and config.design.qk_norm == "all heads":  # a mean square from each rank
        norms = 1 if config.n_kv_head % plan.tp else 2
        collectives.append(Collective("all_gather", norms * 4 * shard.tokens * plan.tp, plan.tp, calls=norms))
    if plan.cp > 1 and kind == "attention":  # queries and outputs, keys and values
        heads = 2 * (config.n_head + math.lcm(config.n_kv_head, plan.tp * plan.cp)) / plan.tp
        size = shard.tokens * heads * config.head_dim * plan.itemsize
        collectives.append(Collective("all_to_all", size, plan.cp, plan.tp, calls=2))
    return collectives


def _bytes(work: Workload, shard: Shard, plan: Plan) -> tuple[float, float, float]:
    config = work.config
    part = shard.part
    tokens = shard.tokens
    itemsize = plan.itemsize
    frozen = part.parameters - part.trained
    state = 4 * (2 * part.trained - uses_muon(work, part) * part.trained_matrices)
    if plan.fsdp and shard.replicas > 1:
        state_bytes = (4 * part.parameters + 4 * part.trained + state) / shard.shards
        if plan.pp > 1 or not part.is_sublayer:  # these stay gathered, with their whole gradients
            state_bytes += itemsize * part.parameters + 4 * part.trained
    else:
        quantized = work.tuning.quantize if part.is_sublayer else None
        frozen_bytes = frozen * {"nf4": 0.52, "int8": 1.0, None: itemsize}[quantized]
        state_bytes = 8 * part.trained + state / shard.replicas + frozen_bytes
        state_bytes += 2 * part.trained_matrices * (itemsize == 2)  # the compute-dtype weight
        if plan.precision == "fp8" and part.kind != "head" and not part.experts:
            state_bytes += 2 * part.trained_matrices  # in two layouts

    activations = tokens * part.saved * _saved_by_rank(config, part, plan)
    if part.kind == "attention" and not plan.on_gpu:
        activations += tokens * config.n_head / plan.tp * _kept_attention_weights(work, part.window, itemsize)
    scratch = activations + (4 if itemsize == 4 else 6) * part.trained  # a gradient before it is summed, and its cast
    if plan.fsdp and plan.pp == 1 and part.is_sublayer:  # its weights, and those prefetched
        scratch += 2 * itemsize * part.parameters
    if part.kind == "head":
        activations += 4 * part.trained_matrices
        vocab = -(-config.vocab_size // plan.tp)
        eager_bytes = 4 if itemsize == 4 and not plan.on_gpu else 8  # a CPU writes the gradient over fp32 logits
        scratch += min(tokens, chunk_rows(vocab, plan.on_gpu)) * vocab * (2 * itemsize if plan.compile else eager_bytes)
    elif plan.activation_checkpointing and part.kind != "embedding":
        chunk = plan.micro_batch_size * work.block_size / (plan.cp * plan.tp)
        activations, scratch = chunk * residual_bytes(plan.precision) * config.n_embd, scratch + activations
    return state_bytes, activations, scratch


def _deferred_bytes(config: ArgonneConfig, shard: Shard, plan: Plan) -> float:
    """The gradient of each linear layer's output, and the layer's input too if that was recomputed."""
    kind = shard.part.kind
    if kind == "attention":
        inner_input = config.n_head * config.head_dim
        inner_outputs = inner_input + 2 * config.n_kv_head * config.head_dim
    elif kind == "mlp":
        inner_input = config.mlp_width
        inner_outputs = config.mlp_width * (1 if config.classic else 2)
    else:
        return 0.0
    inner = inner_outputs + inner_input * plan.activation_checkpointing
    outer = config.n_embd * (1 + plan.activation_checkpointing)
    width = config.experts_per_token * (inner + outer) if shard.part.experts else inner / plan.tp + outer
    return shard.tokens * width * plan.itemsize * (shard.part.trained_matrices > 0)


def residual_bytes(precision: Precision) -> int:
    """The size of an element of the hidden states between sublayers and between stages."""
    return 2 if precision in ("bf16", "fp8") else 4


def _saved_by_rank(config: ArgonneConfig, part: Part, plan: Plan) -> float:
    """The bytes that a rank saves for each of its shard's tokens."""
    saved = _saved_per_token(config, part.kind, plan)
    if part.experts:
        return saved
    if part.kind == "attention":  # the repeated keys and values, and the output on both sides of an all-to-all
        heads = 2 * (math.lcm(config.n_kv_head, plan.tp * plan.cp) - config.n_kv_head) + config.n_head * (plan.cp > 1)
        saved += heads * config.head_dim * plan.itemsize
    gathered = plan.itemsize * config.n_embd * (part.kind != "embedding")  # the norm's output
    return gathered + (saved - gathered) / plan.tp


def _saved_per_token(config: ArgonneConfig, kind: Kind, plan: Plan) -> float:
    """The bytes that autograd saves for each token."""
    itemsize, n_embd = plan.itemsize, config.n_embd
    mask = (1 if plan.compile or plan.on_gpu else itemsize) * (config.dropout > 0)
    norm = n_embd * (residual_bytes(plan.precision) + itemsize + mask)
    if kind in ("attention", "mlp"):  # a second norm's input
        norm += (len(config.design.norms) - 1) * n_embd * itemsize
    if kind == "attention":
        queries, keys = config.n_head * config.head_dim, config.n_kv_head * config.head_dim
        rotated = 0 if config.classic else itemsize + 8 * (config.qk_norm and itemsize == 2 and not plan.compile)
        smeared = itemsize * keys * (config.arch == "fast")
        return norm + (2 * itemsize + rotated) * (queries + keys) + smeared
    swiglu = 3 if plan.compile else 4  # the compiler recomputes the SiLU
    if kind == "mlp" and config.n_experts:  # each chosen expert's input, hidden states and output
        return (
            norm + config.experts_per_token * itemsize * (2 * n_embd + swiglu * config.mlp_width) + 8 * config.n_experts
        )
    if kind == "mlp":
        return norm + config.mlp_width * (2 * itemsize + mask if config.classic else swiglu * itemsize)
    return norm if kind == "head" else n_embd * mask


def _kept_attention_weights(work: Workload, window: int | None, itemsize: int) -> float:
    """The bytes of attention weights that a CPU saves for a query: its keys' if blockwise, or 3 rows with dropout."""
    time = work.block_size
    if work.config.classic and work.config.dropout:
        return 12 * time
    if not uses_blockwise_attention(time, bf16=itemsize == 2):
        return 0
    return itemsize * np.mean([end - first for first, _, end in cpu_blocks(time, window or time)], dtype=float)


def muon_stack_size(elements: int) -> int:
    """How many matrices of one shape Muon takes at once."""
    return max(1, _MUON_CHUNK_BYTES // (4 * elements))


def muon_scratch(work: Workload, plan: Plan) -> float:
    """The bytes that Muon's step needs beside its state: copies of its matrices, and Newton-Schulz on one stack.

    Where matrices are split, the copies are of what an owner receives in one all-to-all. A rank's experts are taken
    all at once.
    """
    stack = max(size * muon_stack_size(size) for size in work.matrix_sizes)
    received = 0.0
    if plan.fsdp or plan.tp > 1:
        received = min(work.muon_elements / plan.pp / plan.state_shards, MUON_ROUND_BYTES / 4)
    dense = 12 * max(received, stack) + 16 * stack
    experts = work.parts[2].experts / 3 / (plan.state_shards if plan.fsdp else plan.ep)
    return min(28 * work.muon_elements, max(dense, 28 * experts))
