"""Turning the plain model into this rank's pipeline stages, with kernels, compiling and sharding applied."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from argonne.errors import first_line
from argonne.kernels import norms
from argonne.kernels.attention import cpu_attention, gpu_attention
from argonne.kernels.cross_entropy import can_fuse
from argonne.kernels.experts import FusedGroupedLinear, FusedMoE, has_plain_gathers
from argonne.kernels.fp8 import ALIGNMENT, Fp8Linear, GatheredFp8Linear
from argonne.kernels.fused_linear import FusedLinear
from argonne.model.build import Materializer
from argonne.model.experts import GroupedLinear, MoE
from argonne.model.gpt import GPT, Block
from argonne.model.losses import recomputation_contexts
from argonne.model.parts import is_hooked, is_ours, is_stock
from argonne.oom import oom_message
from argonne.parallel.context_parallel import apply_cp
from argonne.parallel.devices import compute_dtype, tune_allocator
from argonne.parallel.expert_parallel import ExpertParallel, apply_ep
from argonne.parallel.loading import load_stages
from argonne.parallel.mesh import Mesh
from argonne.parallel.sharding import Placement, Placements, Shards
from argonne.parallel.stage import HalfBlock, Stage, Stages, split
from argonne.planner.plan import Plan

_GRAPHS = 16  # of sublayers: each kind of them, at two micro-batch sizes. Past its limit, torch runs eagerly


def parallelize(model: GPT, plan: Plan, mesh: Mesh, materializer: Materializer) -> tuple[Stages, Shards]:
    """Returns this rank's stages of a model on the meta device, and its shard of each of their tensors."""
    all_stages = split(model, plan.cuts, compute_dtype(plan.precision))
    stages = {index: all_stages[index] for index in plan.stages_of(mesh.pp_rank)}
    placements: Placements = defaultdict(lambda: Placement(mesh.stage_group))  # replicated, unless an axis splits it
    splits_vocabulary = plan.tp > 1 and _has_stock_vocabulary(model)
    for stage in stages.values():
        stage.mesh = mesh
        apply_kernels(stage, plan)
        if plan.precision == "fp8":
            apply_fp8(stage, plan)
        placements |= apply_ep(stage, mesh)
        apply_cp(stage, mesh)
        if plan.tp > 1:
            from argonne.parallel.tensor_parallel import apply_tp  # importing DTensor takes a second

            placements |= apply_tp(stage, mesh, splits_vocabulary)
        if plan.compile:
            apply_compile(stage, plan)
        if plan.activation_checkpointing:
            apply_activation_checkpointing(stage, plan)
    return stages, load_stages(stages, plan, mesh, placements, materializer)


def apply_kernels(stage: Stage, plan: Plan) -> None:
    """Give each stock module its kernels. One that the user has replaced, subclassed or hooked stays as it is."""
    on_gpu = plan.device == "cuda"
    attend = gpu_attention if on_gpu else cpu_attention
    functions = {
        "attend": (F.scaled_dot_product_attention, attend),
        "rms_norm": (F.rms_norm, norms.rms_norm),
        "layer_norm": (F.layer_norm, norms.layer_norm),
    }
    classes: dict[type, type] = {}
    if has_plain_gathers():
        classes[MoE] = FusedMoE
    if not plan.fsdp:  # FSDP casts the weights and owns their gradients
        classes |= {nn.Linear: FusedLinear, GroupedLinear: FusedGroupedLinear}
    for module in list(_stock_modules(stage)):  # a kernel's class is not the model's own
        for name, (primitive, kernel) in functions.items():
            if getattr(module, name, None) is primitive:
                vars(module)[name] = kernel
        module.__class__ = classes.get(type(module), type(module))

    can_sync = not on_gpu and not plan.cuda_graphs  # whether a kernel may read a tensor's values on the host
    stage.skip_unlabelled = can_sync
    if _only_kernels_read_masks(stage, attend):
        has_dropout = stage.config.classic and stage.config.dropout > 0  # FlexAttention has none
        stage.uses_block_masks = on_gpu and not has_dropout
        stage.uses_window_sizes = can_sync
        stage.uses_document_lengths = can_sync and not plan.compile  # each batch's lengths would compile anew


def _only_kernels_read_masks(stage: Stage, attend: Callable) -> bool:
    """If so, a kernel's own form of the mask can stand in for the dense one."""
    embedding = stage.embedding
    if hasattr(stage.head, "loss") or (embedding and not (is_ours(embedding) and is_stock(embedding, type(embedding)))):
        return False
    attentions = [block.attention for block in stage.blocks if getattr(block, "attention", None) is not None]
    stock_blocks = all(is_stock(block, Block, HalfBlock) for block in stage.blocks)
    return stock_blocks and all(vars(attention).get("attend") is attend for attention in attentions)


def apply_fp8(stage: Stage, plan: Plan) -> None:
    """The blocks' trainable linear layers, where their sizes allow. The head and the routers stay in bf16."""
    stock = set(_stock_modules(stage))
    for name, layer in stage.blocks.named_modules():
        is_linear = type(layer) is FusedLinear or (type(layer) is nn.Linear and layer in stock)
        if not is_linear or name.endswith(".router") or not layer.weight.requires_grad:
            continue
        if all(size % (ALIGNMENT * plan.tp) == 0 for size in layer.weight.shape):
            layer.__class__ = GatheredFp8Linear if plan.fsdp else Fp8Linear


def _has_stock_vocabulary(model: GPT) -> bool:
    """If not, each tensor-parallel rank runs the whole embedding and head on its chunk of the sequence."""
    stock = is_stock(model.embedding.tokens, nn.Embedding) and is_stock(model.head.output, nn.Linear)
    return stock and can_fuse(model.head) and not hasattr(model.head, "loss")


def _stock_modules(parent: nn.Module) -> Iterator[nn.Module]:
    """The stock modules under `parent`. Those inside a module of the user's own class are left out."""
    for child in parent.children():
        if is_ours(child) or type(child) in (HalfBlock, nn.Linear):
            if is_stock(child, type(child)):
                yield child
            yield from _stock_modules(child)


class Compiled:
    """A function under torch.compile. If compiling fails, it keeps the reason in `error` and runs the plain one."""

    error: str | None = None

    def __init__(self, function: Callable, **options: Any) -> None:
        self._plain = function
        self._compiled = torch.compile(function, dynamic=False, options=options or None)

    def __call__(self, *arguments: Any) -> Any:
        if self.error is not None:
            return self._plain(*arguments)
        try:
            result = self._compiled(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            if oom_message(error):
                raise
            self.error = first_line(error)
            return self._plain(*arguments)
        if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            self.error = "torch.compile is turned off in this environment, or its errors are suppressed"
        return result


def apply_compile(stage: Stage, plan: Plan) -> None:
    """One graph serves every attention, and one every MLP. A sublayer's own hooks, and FSDP's, stay outside it."""
    options = {}
    torch._dynamo.config.recompile_limit = max(_GRAPHS, torch._dynamo.config.recompile_limit)
    if plan.splits_backward:  # Inductor would write over the tensors that a deferred weight gradient reads
        options = {"allow_buffer_reuse": False, "inplace_buffers": False}
        torch._functorch.config.donated_buffer = False
    compiled_forward = Compiled(_forward, **options)
    stage.softmax = Compiled(stage.softmax)
    stage.compiled = [compiled_forward, stage.softmax]
    for sublayer in filter(_can_compile, stage.sublayers()):
        _use_in_training(sublayer, partial(compiled_forward, sublayer))


def _can_compile(sublayer: nn.Module) -> bool:
    """A graph has no guard on hooks, so it would skip them on one layer or run them on another."""
    _, *inner = sublayer.modules()
    if "forward" in vars(sublayer) or any(map(is_hooked, inner)):
        return False
    return not any(isinstance(module, ExpertParallel) for module in inner)  # its shapes vary


def _forward(module: nn.Module, *arguments: Any) -> Tensor:
    return type(module).forward(module, *arguments)


def apply_activation_checkpointing(stage: Stage, plan: Plan) -> None:
    if plan.device == "cpu":  # the saved inputs would pin the heap between the freed activations
        tune_allocator(lean=True)
    # A capture can't read the RNG's state, so a plan with dropout and checkpointing has no CUDA graphs.
    checkpointed = partial(
        checkpoint, use_reentrant=False, context_fn=recomputation_contexts, preserve_rng_state=not plan.cuda_graphs
    )
    for sublayer in stage.sublayers():
        _use_in_training(sublayer, partial(checkpointed, sublayer.forward))


def _use_in_training(module: nn.Module, training_forward: Callable) -> None:
    """Wrapping `forward`, rather than the module, keeps the names of its parameters and attributes."""
    plain_forward = module.forward

    def forward(*arguments: Any) -> Tensor:
        if module.training and torch.is_grad_enabled():
            return training_forward(*arguments)
        return plain_forward(*arguments)

    module.forward = forward
