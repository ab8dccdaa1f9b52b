"""What each part of an edited model costs, from a pass on the meta device before any worker starts."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from argonne.errors import UserError
from argonne.model.build import stock_model, table_names
from argonne.model.gpt import GPT
from argonne.model.losses import AddedLoss, adding_losses
from argonne.model.parts import parts_of, takes_inputs
from argonne.planner.workload import EditedModel, EditedPart
from argonne.plugin import describe_error


class _Counts(NamedTuple):
    flops: float  # of the forward pass
    saved: float  # bytes kept for the backward pass
    shape: torch.Size  # of its output
    reads_embeddings: bool = False


def measure_edit(model: GPT, block_size: int) -> EditedModel:
    """Each part is compared with the stock one, since the planner has finer figures for that than a count gives."""
    stock_parts = _parts(stock_model(model.config))
    tables = table_names(model)
    shape = embedded = usual = torch.Size([1, block_size, model.config.n_embd])
    stock_counts = {}  # by the part's class
    counts = []
    edited = []
    host_sync = None
    for index, (prefix, part) in enumerate(_parts(model.to("meta"))):
        _, stock = stock_parts[index]
        if type(stock) not in stock_counts:
            stock_counts[type(stock)] = _count(model, stock, index, usual, usual, block_size)
        before = stock_counts[type(stock)]
        try:
            after = _count(model, part, index, shape, embedded, block_size)
        except UserError:
            raise
        except Exception as error:  # it reads a tensor's value, or has a fault that the first step will report
            if isinstance(error, TypeError | AttributeError | NameError) and "meta" not in str(error).lower():
                arguments = "x, inputs" if takes_inputs(model, index) else "x"
                raise UserError(f"{prefix}({arguments}) failed: {describe_error(error)}") from error
            host_sync = host_sync or f"{prefix} can't run without reading the device: {describe_error(error)}"
            added_weights = _matrix_elements(part) - _matrix_elements(stock)
            after = _Counts(before.flops + 2 * block_size * added_weights, before.saved, shape)
        counts.append(after)
        shape = after.shape
        embedded = counts[0].shape

        shapes = {name: tuple(parameter.shape) for name, parameter in part.named_parameters(prefix)}
        frozen = tuple(name for name, parameter in part.named_parameters(prefix) if not parameter.requires_grad)
        extra_flops = (after.flops - before.flops) / block_size
        saved = after.saved / max(before.saved, 1) if index else 1.0
        edited.append(EditedPart(shapes, frozen, extra_flops, saved, tuple(tables & shapes.keys())))
    sent = max(each.shape.numel() for each in counts[:-1])
    if any(each.reads_embeddings for each in counts):
        sent += embedded.numel()
    return EditedModel(tuple(edited), host_sync, sent // block_size)


def _parts(model: GPT) -> list[tuple[str, nn.Module]]:
    """Where a whole block stands for its attention, its MLP's place costs nothing."""
    return [(prefix, nn.Identity() if part is None else part) for prefix, part in parts_of(model)]


def _matrix_elements(part: nn.Module) -> int:
    return sum(parameter.numel() for parameter in part.parameters() if parameter.ndim > 1)


def _count(model: GPT, part: Any, index: int, shape: torch.Size, embedded: torch.Size, block_size: int) -> _Counts:
    """`shape` is that of the part's hidden states, and `embedded` that of the embedding's output."""
    x = ids = torch.empty(1, block_size, dtype=torch.long, device="meta")
    embeddings = torch.empty(embedded, device="meta", requires_grad=True)
    positions = ids if block_size > model.config.block_size else None  # only packed rows can outgrow the context
    inputs = model.layer_inputs(ids, ids, positions, None)
    if index > 0:
        x = torch.empty(shape, device="meta", requires_grad=True)
        inputs = inputs._replace(embeddings=embeddings)
    added: list[AddedLoss] = []
    saved = {}

    def count_saved(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter) and not isinstance(tensor._base, nn.Parameter):
            saved[id(tensor)] = tensor.nbytes
        return tensor

    with (
        FlopCounterMode(display=False) as counter,
        _FusedKernels() as attention,
        torch.autograd.graph.saved_tensors_hooks(count_saved, lambda tensor: tensor),
        adding_losses(torch.empty(ids.shape, device="meta"), added),
    ):
        if hasattr(part, "loss") and index > 2 * model.config.n_layer:  # the head's own
            y = part.loss(x, inputs)
        elif takes_inputs(model, index):
            y = part(x, inputs)
        else:
            y = part(x)
    for loss in added:
        if loss.hidden_states.requires_grad and not _depends_on(y, loss.hidden_states):
            raise UserError(f"the added loss {loss.name!r} would get no gradient. Go on with what add_loss returns.")
    flops = counter.get_total_flops() + attention.flops
    return _Counts(flops, sum(saved.values()) + attention.saved, y.shape, _depends_on(y, embeddings))


def _depends_on(y: Tensor, x: Tensor) -> bool:
    return y.requires_grad and torch.autograd.grad(y.sum(), x, retain_graph=True, allow_unused=True)[0] is not None


class _FusedKernels(TorchFunctionMode):
    """Counts SDPA as a fused causal kernel, where the meta device would run and save the whole square of scores."""

    flops = saved = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._grouped_mm and args[1].ndim == 3:  # its meta kernel takes only bf16, and has no FLOP count
            return args[0] @ args[1][0]
        if func is not F.scaled_dot_product_attention or len(args) < 3:
            return func(*args, **kwargs or {})
        q, k, v = args[:3]
        self.flops += q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])
        self.saved += q.nbytes + k.nbytes + v.nbytes
        return (q.sum() + k.sum() + v.sum()).repeat(*q.shape[:-1], v.shape[-1])
