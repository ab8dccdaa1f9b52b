"""Custom ops: functions that torch.compile runs whole, with their side effects."""

from collections.abc import Callable
from typing import Any

import torch


def define_op(function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Make a function `torch.ops.argonne.NAME`. `fake` gives its result's shapes.

    `torch.library.custom_op` would import the compiler into every eager run.
    """
    name = f"argonne::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, fake)
