"""Faster forms of torch's primitives, with their signatures. None restates a formula of the model's.

They are applied from outside, and only to modules that are unmodified.
"""

from operator import attrgetter

from torch import nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN_HOOKS, _GLOBAL_HOOKS = attrgetter(*_HOOKS), attrgetter(*(f"_global{hooks}" for hooks in _HOOKS))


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
