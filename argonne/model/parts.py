"""The parts that stages are made of, and the tests for whether a module is still as gpt.py made it."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from argonne.model.gpt import GPT, Block

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN_HOOKS = attrgetter(*_HOOKS)
_GLOBAL_HOOKS = attrgetter(*("_global" + name for name in _HOOKS))


def is_hooked(module: nn.Module) -> bool:
    """Whether a hook, of its own or a global one, would fire when the module runs or its parameters get gradients."""
    if any(_OWN_HOOKS(module)) or any(_GLOBAL_HOOKS(torch_module)):
        return True
    parameters = (parameter for parameter in module._parameters.values() if parameter is not None)
    return any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters)


def is_stock(module: nn.Module, *classes: type) -> bool:
    """Whether the module is exactly one of `classes`: not a subclass, not hooked, and with its class's `forward`."""
    return type(module) in classes and "forward" not in vars(module) and not is_hooked(module)


def is_ours(module: nn.Module) -> bool:
    """Whether the module's class is defined under argonne/model/, or is a plain container."""
    return type(module) is nn.ModuleList or type(module).__module__.startswith("argonne.model.")


_code_of = attrgetter("__code__.co_code", "__code__.co_names", "__code__.co_consts")


def same_code(method: object, plain: object) -> bool:
    """Whether a method of the model still has just the code of `plain`, for which something faster stands in."""
    return hasattr(method, "__code__") and _code_of(method) == _code_of(plain)


def is_plain_block(block: nn.Module) -> bool:
    """Whether the block's code is its attention and then its MLP, and no more."""
    if type(block) is not Block:
        return False
    return same_code(Block.forward, lambda self, x, inputs: self.mlp(self.attention(x, inputs)))


def can_cut(block: nn.Module) -> bool:
    """Whether the block's two halves, run one after the other, skip nothing: no code of its own, and no hook."""
    return is_stock(block, Block) and is_plain_block(block)


def parts_of(
    model: GPT, has_halves: Callable[[nn.Module], bool] = is_plain_block
) -> list[tuple[str, nn.Module | None]]:
    """The units that stages are made of, with their names. A block without halves stands in its attention's place."""
    parts: list[tuple[str, Any]] = [("embedding", model.embedding)]
    for layer, block in enumerate(model.blocks):
        name = f"blocks.{layer}"
        if has_halves(block):
            parts += [(name + ".attention", block.attention), (name + ".mlp", block.mlp)]
        else:
            parts += [(name, block), ("", None)]
    return [*parts, ("head", model.head)]


def takes_inputs(model: GPT, index: int) -> bool:
    """Whether this one of `parts_of` is the embedding or an attention, which get `inputs` too."""
    return index == 0 or (index % 2 == 1 and index < 2 * model.config.n_layer)


def named_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    return dict([*module.named_parameters(prefix), *module.named_buffers(prefix)])
