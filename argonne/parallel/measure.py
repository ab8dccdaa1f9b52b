"""What each part of an edited model costs, from a pass on the meta device before any worker starts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from argonne.errors import UserError
from argonne.model.build import apply_design, on_meta_device, table_names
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


class _FusedKernels(TorchFunctionMode):
    """Counts SDPA as a fused causal kernel, where the meta device would run and save the whole square of scores."""

    flops = saved = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._grouped_mm and args[1].ndim == 3:  # its meta kernel takes only bf16, and has no FLOP count
            return args[0] @ args[1][0]
        if func is not F.scaled_dot_product_attention or len(args) < 3:
            return func(*args, **kwargs or {})
        q, k, v = args[:3]
        self.flops += q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])
        self.saved += q.nbytes + k.nbytes + v.nbytes
        return (q.sum() + k.sum() + v.sum()).repeat(*q.shape[:-1], v.shape[-1])


def measure_edit(model: GPT, block_size: int) -> EditedModel:
    """Each part is compared with the stock one, since the planner has finer figures for that than a count gives."""
    with on_meta_device():
        stock = [part for _, part in parts_of(apply_design(GPT(model.config)))]
    parts, known, blocker = [], dict[type, _Counts](), None
    counts, tables = list[_Counts](), table_names(model)
    shape = embedded = usual = torch.Size([1, block_size, model.config.n_embd])
    for index, ((prefix, part), plain) in enumerate(zip(parts_of(model.to("meta")), stock, strict=True)):
        parameters = dict(part.named_parameters(prefix)) if part is not None else {}
        shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        before = known[type(plain)] = known.get(type(plain)) or _count(model, plain, index, usual, usual, block_size)
        try:
            after = _count(model, part, index, shape, embedded, block_size)
        except UserError:
            raise
        except Exception as error:  # it reads a tensor's value, or has a fault that the first step will report
            if isinstance(error, TypeError | AttributeError | NameError) and "meta" not in str(error).lower():
                call = f"{prefix}{'(x, inputs)' if takes_inputs(model, index) else '(x)'}"
                raise UserError(f"{call} failed: {describe_error(error)}") from error
            blocker = blocker or f"{prefix} can't run without reading the device: {describe_error(error)}"
            size = sum(parameter.numel() for parameter in parameters.values() if parameter.ndim > 1)
            assert plain is not None
            extra = size - sum(parameter.numel() for parameter in plain.parameters() if parameter.ndim > 1)
            after = _Counts(before.flops + 2 * block_size * extra, before.saved, shape)
        shape, embedded = after.shape, embedded if index else after.shape
        frozen = tuple(name for name, parameter in parameters.items() if not parameter.requires_grad)
        extra_flops, saved = (after.flops - before.flops) / block_size, after.saved / max(before.saved, 1)
        parts.append(EditedPart(shapes, frozen, extra_flops, saved if index else 1.0, tuple(tables & shapes.keys())))
        counts.append(after)
    widest = max(each.shape.numel() for each in counts[:-1])
    carried = embedded.numel() if any(each.reads_embeddings for each in counts) else 0
    return EditedModel(tuple(parts), blocker, (widest + carried) // block_size)


def _count(
    model: GPT, part: nn.Module | None, index: int, shape: torch.Size, embedded: torch.Size, block_size: int
) -> _Counts:
    """`shape` is that of the part's hidden states, and `embedded` that of the embedding's output."""
    if part is None:
        return _Counts(0, 0, shape)
    x, embeddings = (torch.empty(size, device="meta", requires_grad=True) for size in (shape, embedded))
    ids = torch.empty(1, block_size, dtype=torch.long, device="meta")
    positions = ids if block_size > model.config.block_size else None  # only packed rows can outgrow the context
    inputs = model.layer_inputs(ids, ids, positions, None)._replace(embeddings=embeddings if index else None)
    own_loss: Any = getattr(part, "loss", None) if part is model.head else None
    arguments = [x if index else ids, *([inputs] if takes_inputs(model, index) or own_loss else [])]
    added: list[AddedLoss] = []
    saved: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        if not isinstance(tensor._base if tensor._is_view() else tensor, nn.Parameter):
            saved[id(tensor)] = tensor.nbytes
        return tensor

    with (
        FlopCounterMode(display=False) as counter,
        _FusedKernels() as attention,
        torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
        adding_losses(torch.empty(ids.shape, device="meta"), added),
    ):
        y = (own_loss or part)(*arguments)
    for loss in added:
        states = loss.hidden_states
        if (
            states.requires_grad
            and torch.autograd.grad(y.sum(), states, retain_graph=True, allow_unused=True)[0] is None
        ):
            raise UserError(f"the added loss {loss.name!r} would get no gradient. Go on with what add_loss returns.")
    reads = y.requires_grad and torch.autograd.grad(y.sum(), embeddings, allow_unused=True)[0] is not None
    return _Counts(counter.get_total_flops() + attention.flops, sum(saved.values()) + attention.saved, y.shape, reads)
