"""Rendering and tokenizing messages with a chat template. Only the template itself can write a special token."""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from importlib import resources
from itertools import chain, product, starmap
from typing import Any, NoReturn

import jinja2
import numpy as np
import tokenizers
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.settings import named_tokens, own_tokens, set_statement
from argonne.errors import UserError

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None
Variables = dict[str, Any]  # what a template is given beside the messages: tools, documents, chat_template_kwargs

# Probes, whose rendering shows what a template does.
PLACEHOLDER = "\ufdd0"  # a noncharacter, so that it has nothing in common with a real message
QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": PLACEHOLDER}
_FUNCTION = {"name": "look", "arguments": {"at": PLACEHOLDER}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcdefghi", "type": "function", "function": _FUNCTION}],
}
_SCHEMA = {"name": "look", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOL = {"type": "function", "function": _SCHEMA}

_CUNEIFORM = list(map(chr, range(0x12000, 0x12300)))  # letters that no normalizer changes
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # a lone surrogate: JSON can escape one, but tokenizers reject it
_BARE = {"post_processor": None, "padding": None, "truncation": None}  # a post-processor would trim the offsets


class RenderError(UserError):
    """The template can't render these messages."""


class Arguments(dict[str, Any]):
    """A tool call's arguments, with the JSON text that they were parsed from."""

    def __init__(self, values: dict[str, Any], text: str) -> None:
        super().__init__(values)
        self.text = text


@dataclass(frozen=True)
class _MessageFormat:
    """The format in which a template takes messages. The defaults are what transformers recommends."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    empty_as_none: bool = False  # the content beside tool calls

    def convert(self, message: Message) -> Message:
        message = dict(message)
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        if self.empty_as_none and "tool_calls" in message and not message["content"]:
            message["content"] = None
        elif self.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments.text if isinstance(arguments, Arguments) else _to_json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}


def default_template() -> str:
    return resources.files(__package__).joinpath("default.jinja").read_text(encoding="utf-8")


def tool_use_template(tokenizer: Tokenizer) -> str | None:
    """The template that transformers picks for a conversation with tools, if the tokenizer has one for that."""
    settings = json.loads(tokenizer.tokenizer_config)
    tokens = "".join(set_statement(name, token) for name, token in named_tokens(settings).items())
    named = settings.get("chat_template", ())
    return next((tokens + item["template"] for item in named if item["name"] == "tool_use"), None)


def encode_chat_prompt(tokenizer: Tokenizer, messages: list[Message], tools: Tools = None) -> list[int]:
    """Encode the conversation so far, followed by the header of the assistant's next turn."""
    template = template_of(tokenizer)
    [(ids, _)] = template.encode([template.render(messages, {"tools": tools}, prompt=True)])
    return ids.tolist()


@lru_cache(maxsize=2)
def template_of(tokenizer: Tokenizer) -> "Template":
    return Template(tokenizer)


class Template:
    """A tokenizer's chat template, or the default one.

    `render` puts a random key before each special token that the template writes, and `encode` treats only those as
    special. The text can then be encoded in one piece, which SentencePiece's handling of spaces depends on.
    """

    def __init__(self, tokenizer: Tokenizer, now: datetime | None = None, convert: bool = True) -> None:
        environment = _environment(now)
        self._names: set[str] = set()  # of the variables that it reads
        self._compiled = self._compile(environment, tokenizer.chat_template or default_template())
        self._for_tools = self._compiled
        if source := tool_use_template(tokenizer):
            self._for_tools = self._compile(environment, source)
        self._variables = {"tools": None, "documents": None} | own_tokens(tokenizer)

        self._key = secrets.token_hex(8)  # while rendering: ASCII, which no filter escapes
        self._text_key = "".join(secrets.choice(_CUNEIFORM) for _ in range(7))  # then: one that holds no word
        self._backend = _bare_backend(tokenizer)
        self.added = self._backend.get_added_tokens_decoder()
        special = {id_: token for id_, token in self.added.items() if token.special}
        longest_first = sorted((token.content for token in special.values()), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._stray_key = re.compile(f"{self._key}(?!{self._special.pattern})")
        self._real_ids = self._add_keyed_tokens(special, tokenizer.vocab_size)

        self._format = _MessageFormat()
        if convert:
            self._format = max(starmap(_MessageFormat, product((False, True), repeat=3)), key=self._try_format)

    def _compile(self, environment: jinja2.Environment, source: str) -> jinja2.Template:
        try:
            tree = environment.parse(source)
            self._names |= {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            compiled = environment.from_string(tree)
            compiled.globals = dict(compiled.globals)  # each rendering copies them, and a ChainMap is slow to copy
            return compiled
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"line {error.lineno} of the chat template is not valid Jinja: {error.message} "
                "Correct it, or pass --chat-template default."
            ) from error

    def _add_keyed_tokens(self, special: dict[int, tokenizers.AddedToken], vocab_size: int) -> np.ndarray:
        """Add each special token with the key before it. Returns the real id for each of the backend's ids."""
        # New ids start at the count of tokens, which is an id in use if the vocabulary has gaps.
        gaps = vocab_size - self._backend.get_vocab_size()
        self._backend.add_tokens([f"{self._key}gap{number}" for number in range(gaps)])
        self._backend.add_tokens([_with_content(token, self.token_text(id_)) for id_, token in special.items()])
        id_of = {token.content: id_ for id_, token in self._backend.get_added_tokens_decoder().items()}
        aliases = [id_of[self.token_text(id_)] for id_ in special]
        real_ids = np.arange(max([vocab_size, *aliases]) + 1)
        real_ids[aliases] = list(special)
        return real_ids

    def _try_format(self, message_format: _MessageFormat) -> tuple[bool, bool]:
        """Switch to a format, and say whether the template then renders an answer, and a tool call."""
        self._format = message_format
        answered = self.try_render([QUESTION, ANSWER])
        called = self.try_render([QUESTION, CALL], {"tools": [_TOOL]})
        return PLACEHOLDER in answered, PLACEHOLDER in called  # a dict's repr, which is no JSON, escapes it

    def reads(self, variable: str) -> bool:
        return variable in self._names

    def special_tokens_in(self, value: Any) -> set[str]:
        return set(self._special.findall(_to_json(value)))

    def token_text(self, id_: int) -> str:
        """How an added token appears in rendered text."""
        token = self.added[id_]
        return self._text_key + token.content if token.special else token.content

    def render(
        self, messages: list[Message], variables: Variables | None = None, *, prompt: bool = False, delimiter: str = ""
    ) -> str:
        """Render to text. `prompt` adds the generation prompt; `delimiter` surrounds each `{% generation %}` block."""
        given = self._variables | self._keyed(variables or {})
        try:
            text = (self._for_tools if given["tools"] else self._compiled).render(
                given,
                messages=self._keyed([self._format.convert(message) for message in messages]),
                add_generation_prompt=prompt,
                generation_delimiter=delimiter,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RenderError(
                f"the chat template can't render this conversation ({error}). "
                "Change the conversation, or pass another --chat-template, such as `default`."
            ) from error
        if not text:
            raise RenderError("the chat template renders nothing for this conversation. Pass another --chat-template.")
        if broken := _HALF_CHARACTER.search(text):
            raise RenderError(
                f"a message holds {broken[0]!a}, which is half a character (a lone surrogate). Remove it."
            )
        # Special tokens inside messages were keyed before rendering too. Their two keys cancel, leaving plain text.
        # A template that cuts a message at such a token leaves a key with no token after it.
        text = self._stray_key.sub("", self._keyed(text).replace(self._key * 2, ""))
        return text.replace(self._key, self._text_key)

    def try_render(self, messages: list[Message], variables: Variables | None = None, *, prompt: bool = False) -> str:
        """As `render`, but empty if the template fails."""
        with suppress(RenderError):
            return self.render(messages, variables, prompt=prompt)
        return ""

    def encode(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each rendered text's ids [tokens] and character offsets [tokens, 2]."""
        return [
            (self._real_ids[encoding.ids], np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2))
            for encoding in self._backend.encode_batch(texts, add_special_tokens=False)
        ]

    def _keyed(self, value: Any) -> Any:
        """Put the key before every special token in a nested value."""
        if isinstance(value, str):
            return self._special.sub(lambda match: self._key + match[0], value)
        if isinstance(value, dict):
            return {self._keyed(key): self._keyed(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._keyed(item) for item in value]
        return value


def _bare_backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(json.dumps(json.loads(tokenizer.definition) | _BARE))
    backend.encode_special_tokens = True
    # Some tokenizers have their begin and end tokens as plain vocabulary, which no text would encode to.
    plain = {tokenizer.begin_id, tokenizer.end_id}.difference(backend.get_added_tokens_decoder())
    backend.add_special_tokens([backend.id_to_token(id_) for id_ in plain if id_ is not None])
    return backend


def _with_content(token: tokenizers.AddedToken, content: str) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        content, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
    )


class _GenerationTag(Extension):
    """Implements `{% generation %}` by putting the variable `generation_delimiter` on both sides of the block."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_delimited"), [], [], body).set_lineno(line)

    @jinja2.pass_context
    def _delimited(self, context: Context, caller: Callable[[], str]) -> str:
        delimiter = context.get("generation_delimiter", "")
        return f"{delimiter}{caller()}{delimiter}"


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """transformers' `tojson` filter. Jinja's own sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment(now: datetime | None) -> jinja2.Environment:
    """What transformers gives a template, in Jinja's sandbox because templates come with downloads."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: (now or datetime.now()).strftime(pattern)
    return environment
