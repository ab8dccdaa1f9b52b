"""The flags that say how conversations are read, rendered and labelled."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import UseAppendAction, arg

from argonne.errors import UserError
from argonne.records import Given

Markers = tuple[tuple[str, str], ...]

# tyro appends only to a plain tuple, not to an optional one.
_REPEATABLE = arg(constructor=UseAppendAction[Markers], metavar="START END", help_behavior_hint="(repeatable)")


@dataclass(frozen=True)
class LabelOptions:
    """How conversations are read and labelled."""

    prompt_column: Given[str] = None
    """The column that holds the user's turn. Default: recognised from the column names."""
    response_column: Given[str] = None
    """The column that holds the assistant's answer."""
    chat_template: Given[str] = None
    """A Jinja file, a template's own text, or `default`. Default: the model's template, else `default`."""
    mask_between: Annotated[Markers | None, _REPEATABLE] = None
    """Don't train on the parts of an answer from START to END, such as a tool's result."""
    drop_reasoning: Given[bool] = None
    """Leave out the answers' reasoning."""
    train_on_all: Given[bool] = None
    """Train on every token, not just on the assistant's."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "mask_between", self.mask_between or None)  # an absent flag is parsed as ()


@dataclass(frozen=True)
class ChatOptions(LabelOptions):
    """Conversations."""

    add_tokens: Annotated[Given[tuple[str, ...]], arg(metavar="TOKEN...")] = None
    """New tokens for the vocabulary. Each is encoded as one token, also inside messages."""

    def check(self) -> None:
        if not all(marker for pair in self.mask_between or () for marker in pair):
            raise UserError("--mask-between has an empty marker. Quote each one, as in --mask-between '<<' '>>'.")
        if not all(spelling.strip() for spelling in self.add_tokens or ()):
            raise UserError("--add-tokens has an empty token. Quote each one, as in --add-tokens '<calc>' '</calc>'.")
        if self.prompt_column and self.prompt_column == self.response_column:
            raise UserError(f"--prompt-column and --response-column are both {self.prompt_column!r}. Name two columns.")
