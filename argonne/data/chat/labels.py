"""Choosing the tokens to train on: finding the assistant's turns in rendered text, and labelling them."""

import re
import secrets
from bisect import bisect_left
from dataclasses import dataclass
from itertools import product

import numpy as np

from argonne.data.chat.formats import Conversation
from argonne.data.chat.loss_masks import Span, masked_spans
from argonne.data.chat.messages import MASKS
from argonne.data.chat.options import ChatOptions
from argonne.data.chat.template import ANSWER, CALL, PLACEHOLDER, QUESTION, Message, Template, Variables
from argonne.data.chat.unused import OVERRULED, Unused, left_out
from argonne.data.options import DATA_VERSION
from argonne.errors import UserError


class TurnFinder:
    """Finds the assistant's turns in any template's output, by rendering probe messages and comparing the text."""

    def __init__(self, template: Template, version: int = DATA_VERSION) -> None:
        self.template = template
        self._delimiter = secrets.token_hex(8)
        last = self._tail([QUESTION, ANSWER])
        # Text that follows only the last turn ends the conversation, not the turn.
        earlier = self._tail([QUESTION, ANSWER, QUESTION])
        stops = self._stop_tokens_in(last[: _common_prefix(last, earlier)])
        if not stops:
            stops = self._stop_tokens_in(last)
            if stops and version > 2:  # OLMo 3 ends its last answer with one token, and the others with another
                stops += [id_ for id_ in self._stop_tokens_in(earlier) if earlier.startswith(template.token_text(id_))]
        after_call = self._tail([QUESTION, CALL])
        if not any(template.token_text(id_) in after_call for id_ in stops):
            stops += self._stop_tokens_in(after_call)
        self.stop_ids = tuple(stops)

        self._stop = re.compile("|".join(re.escape(template.token_text(id_)) for id_ in self.stop_ids) or "(?!)")
        self._stop_distance = stop.start() if (stop := self._stop.search(last)) else 0  # from an answer's end
        prompt = template.try_render([QUESTION], prompt=True)
        self._header = prompt.removeprefix(template.try_render([QUESTION]))
        # What the model writes before an answer's own text, such as a space.
        before_answer, answer, _ = template.try_render([QUESTION, ANSWER]).partition(PLACEHOLDER)
        self._answer_prefix = before_answer.removeprefix(prompt)
        self.never_stops = bool(answer) and not stops  # of a template that rejects the probes, nothing is known

    def find(self, messages: list[Message], variables: Variables) -> tuple[str, list[Span]]:
        """Return the rendered text and each answer's span, from after its header through its end-of-turn token."""
        pieces = self.template.render(messages, variables, delimiter=self._delimiter).split(self._delimiter)
        text = "".join(pieces)
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        wanted = [index for index in answers if messages[index].get("weight") != 0]
        if len(pieces) > 1 and wanted == answers:
            return text, self._delimited(text, pieces)
        return text, [self.locate(text, messages, variables, index) for index in wanted]

    def without_stop(self, text: str, answer: Span) -> Span:
        start, end = answer
        return start, next((stop.start() for stop in self._stop.finditer(text, start, end) if stop.end() == end), end)

    def _delimited(self, text: str, pieces: list[str]) -> list[Span]:
        """The answers' spans, from the template's own `{% generation %}` blocks."""
        spans = []
        end = 0
        for outside, inside in zip(pieces[::2], pieces[1::2], strict=False):
            start = end + len(outside)
            end = start + len(inside)
            if inside.startswith(self._header):
                start += len(self._header)
            spans.append((start, self._stop_end(text, start, start + len(text[start:end].rstrip())) or end))
        return spans

    def locate(self, text: str, messages: list[Message], variables: Variables, index: int) -> Span:
        """One answer's span. Most templates only append, so rendering the messages up to it shows where it lies."""
        before = self.template.try_render(messages[:index], variables, prompt=True)
        through = self.template.try_render(messages[: index + 1], variables) if index + 1 < len(messages) else text
        start = len(before) if text.startswith(before) else 0
        end = len(through) if text.startswith(through) else 0
        if not (start and end):  # others move the system message, or drop the reasoning of earlier turns
            first, last = self._changed(text, messages, variables, index)
            start = start or len(text[:first].removesuffix(self._answer_prefix))
            if not end:
                return start, self._stop_end(text, start, last) or last
        return start, max((stop.end() for stop in self._stop.finditer(text, start, end)), default=end)

    def _changed(self, text: str, messages: list[Message], variables: Variables, index: int) -> Span:
        """The span of `text` that changes when one message is replaced with a placeholder."""
        kept = {key: value for key, value in messages[index].items() if key not in ("tool_calls", "reasoning_content")}
        changed = [*messages[:index], kept | {"content": PLACEHOLDER}, *messages[index + 1 :]]
        other = self.template.render(changed, variables)
        start = _common_prefix(text, other)
        return start, len(text) - _common_prefix(text[start:][::-1], other[start:][::-1])

    def _stop_end(self, text: str, start: int, end: int) -> int | None:
        """The end of the stop token that lies at `end`, or just after it."""
        for stop in self._stop.finditer(text, start):
            if stop.end() >= end:
                gap = text[end : stop.start()].lstrip()
                return stop.end() if len(gap) <= self._stop_distance else None
        return None

    def _tail(self, messages: list[Message]) -> str:
        """The rendered text after the placeholder."""
        return self.template.try_render(messages).partition(PLACEHOLDER)[2]

    def _stop_tokens_in(self, tail: str) -> list[int]:
        """The first special token after an answer, else the last added one, as in `</tool_call><|im_end|>`."""
        added = self.template.added
        found = [id_ for id_ in added if added[id_].content.strip() and self.template.token_text(id_) in tail]
        found.sort(key=lambda id_: tail.find(self.template.token_text(id_)))
        return [id_ for id_ in found if added[id_].special][:1] or found[-1:]


def _common_prefix(text: str, other: str) -> int:
    """The length of the longest common prefix."""
    return bisect_left(range(len(text)), True, key=lambda last: not other.startswith(text[: last + 1]))


@dataclass(frozen=True)
class Rendered:
    """A rendered conversation, with the spans to train on and the spans masked out of those."""

    conversation: Conversation
    text: str
    trained: list[Span]
    masked: list[Span]
    unused: Unused
    file: str = ""


@dataclass(frozen=True)
class Example:
    ids: np.ndarray  # [tokens]
    labelled: np.ndarray  # [tokens] bool; never the first token, which nothing predicts

    def cut(self, block_size: int) -> "Example":
        """Truncate to one sequence (`block_size` + 1 tokens), and drop everything after the last label."""
        labels = np.flatnonzero(self.labelled[: block_size + 1])
        end = labels[-1] + 1 if len(labels) else 0
        return Example(self.ids[:end], self.labelled[:end])

    def runs(self) -> list[tuple[bool, np.ndarray]]:
        """Split the ids into runs that are all labelled or all unlabelled."""
        starts = np.flatnonzero(np.diff(self.labelled)) + 1
        return list(zip(self.labelled[[0, *starts]].tolist(), np.split(self.ids, starts), strict=True))


def render(conversation: Conversation, turns: TurnFinder, options: ChatOptions) -> Rendered:
    messages = conversation.messages
    variables = conversation.template_variables
    text, answers = turns.find(messages, variables)
    trained = [(0, len(text))] if options.train_on_all else answers
    unused = conversation.unused | left_out(turns.template, text, messages, variables)
    masked = []
    for (opening, closing), answer in product(options.mask_between or (), answers):
        masked += _between(text, turns.without_stop(text, answer), opening, closing)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if MASKS in message:
            answer = turns.without_stop(text, turns.locate(text, messages, variables, index))
            masked += masked_spans(message, text, answer, unused)
        reasoning = message.get("reasoning_content", "").strip()
        if message.get("weight") == 0:
            if options.train_on_all:
                unused.add((OVERRULED, "an answer that is only context, which --train-on-all learns"))
        elif reasoning and reasoning in text and all(text.find(reasoning, *span) < 0 for span in trained):
            unused.add((OVERRULED, "reasoning that the chat template shows only as context"))
    return Rendered(conversation, text, trained, masked, unused)


def label(rendered: list[Rendered], turns: TurnFinder) -> list[Example]:
    """Tokenize and label. A token is labelled if it overlaps a trained span and no masked span."""
    examples = []
    for item, (ids, offsets) in zip(rendered, turns.template.encode([item.text for item in rendered]), strict=True):
        labelled = _touching(offsets, item.trained) & ~_touching(offsets, item.masked)
        labelled[:1] = False
        examples.append(Example(ids, labelled))
    return examples


def _touching(offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
    touching = np.zeros(len(offsets), dtype=bool)
    for start, end in spans:
        if start < end:
            touching |= (offsets[:, 0] < end) & (offsets[:, 1] > start)
    return touching


def _between(text: str, answer: Span, opening: str, closing: str) -> list[Span]:
    """The spans of an answer from `opening` through `closing`."""
    pair = re.compile(f"{re.escape(opening)}(.*?){re.escape(closing)}", re.DOTALL)
    pieces = pair.split(text[slice(*answer)])  # outside a pair and inside one, in turn
    for found, missing in ((opening, closing), (closing, opening)):
        if any(found in piece for piece in pieces):
            raise UserError(f"an answer has {found!r} without its {missing!r}. Balance them, or change --mask-between.")
    return [match.span() for match in pair.finditer(text, *answer)]
