"""The `generate` command: continue prompts, or hold a conversation."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from tyro.conf import FlagCreatePairsOff, UseAppendAction, arg

from argonne.cli import parse, run
from argonne.console import log, printable, warn
from argonne.errors import UserError
from argonne.inference.options import PlacedModelOptions
from argonne.records import Given

if TYPE_CHECKING:
    from argonne.data.tokenizer import Tokenizer

DEFAULT_PROMPT = "Long long time ago, "
SEPARATOR = "-" * 40

Writer = Callable[[list[list[int]]], list[Iterator[str]]]  # prompts to their continuations, each in pieces


@dataclass(frozen=True)
class Options(PlacedModelOptions):
    """Continue prompts with a model, or talk to it."""

    prompt: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="TEXT", help_behavior_hint="(repeatable)")] = ()
    """The text to continue. Several run as one batch. Without one: "Long long time ago, "."""
    max_new_tokens: int = 200
    """The most tokens to add to each prompt, or to an answer."""
    stop: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="TEXT", help_behavior_hint="(repeatable)")] = ()
    """End a continuation or an answer just before this text."""
    temperature: float = 0.7
    """0 is greedy."""
    top_k: int = 0
    """Draw from only this many of the likeliest tokens. 0 is no limit."""
    top_p: float = 1.0
    """Draw from only the likeliest tokens that together have this probability."""
    seed: Given[int] = None
    """Makes the output repeat."""
    chat: FlagCreatePairsOff[bool] = False
    """Hold a conversation, a message to a line of standard input. With --prompt, answer that and exit."""
    system: Given[str] = None
    """The system message of --chat."""


def main(argv: list[str] | None = None) -> int:
    options = parse(Options, argv, "generate")
    if options.system is not None and not options.chat:
        raise UserError("--system is a conversation's first message. Add --chat.")
    if "" in options.stop:
        raise UserError("--stop is empty, so nothing would be generated. For a line break in bash, write $'\\n'.")
    options = replace(
        options,
        prompt=tuple(map(_as_utf8, options.prompt)),
        stop=tuple(map(_as_utf8, options.stop)),
        system=options.system and _as_utf8(options.system),
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal can't encode

    from argonne.inference.chat import Conversation

    write, tokenizer, block_size = _start(options)
    new_chat = partial(Conversation, tokenizer, options.system, block_size, options.max_new_tokens)
    if not options.chat:
        texts = options.prompt or (DEFAULT_PROMPT,)
        prompts = [tokenizer.encode_prompt(text) for text in texts]
        longest = max(map(len, prompts))
        if longest > block_size:
            warn(f"a prompt has {longest} tokens, and the model sees only the last {block_size}.")
        _show_all(texts, write(prompts))
    elif options.prompt:
        prompts = [new_chat().ask(text) for text in options.prompt]
        _show_all([""] * len(prompts), write(prompts))
    else:
        chat = new_chat()
        for message in _messages():
            try:
                (pieces,) = write([chat.ask(_as_utf8(message))])
            except UserError as error:
                if not sys.stdin.isatty():
                    raise
                log(f"error: {error}")  # someone is there to try again, and keeps the conversation
            else:
                chat.answer(_show("", pieces))
    return 0


def _start(options: Options) -> tuple[Writer, "Tokenizer", int]:
    """Load the model. Returns what writes with it, its tokenizer and its context length."""
    import torch

    from argonne.api import load
    from argonne.inference.sampling import Sampling
    from argonne.inference.text import split_rows, stream_text, until_stop

    sampling = (options.temperature, options.top_k, options.top_p)
    Sampling(*sampling)  # a mistake should not wait for the model to load
    if options.max_new_tokens < 0:
        raise UserError(f"--max-new-tokens is {options.max_new_tokens}, but must be at least 0.")
    model, tokenizer = load(options.model, **options.for_load())
    if options.chat and not tokenizer.chat_template:
        warn("this model has no chat template, so the default one is used. `argonne finetune` teaches a model to chat.")
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if options.seed is None else options.seed % 2**64)
    stop_ids = {tokenizer.end_id, *tokenizer.stop_ids}

    def write(prompts: list[list[int]]) -> list[Iterator[str]]:
        steps = model.stream(prompts, options.max_new_tokens, *sampling, stop_ids=stop_ids, generator=generator)
        rows = zip(split_rows(steps, len(prompts)), prompts, strict=True)
        texts = (stream_text(tokenizer, ids, () if options.chat else prompt) for ids, prompt in rows)
        return [until_stop(pieces, options.stop) for pieces in texts]

    return write, tokenizer, model.config.block_size


def _messages() -> Iterator[str]:
    """The lines of standard input that say something."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape", newline=None)  # `_as_utf8` is the one to complain
    if interactive := sys.stdin.isatty():
        log("Type a message and press Enter. Ctrl-D ends the conversation.")
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if message := line.removeprefix("\ufeff").strip():
            yield message


def _as_utf8(text: str) -> str:
    """Python keeps the bytes that the locale could not decode as lone surrogates, which no tokenizer takes."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise UserError(f"{text[:40]!a} is not valid UTF-8. Convert it, with iconv for example.") from None


def _show_all(openings: Iterable[str], continuations: Iterable[Iterator[str]]) -> None:
    for index, (opening, pieces) in enumerate(zip(openings, continuations, strict=True)):
        if index:
            print(SEPARATOR)
        _show(opening, pieces)


def _show(opening: str, pieces: Iterable[str]) -> str:
    """Print the pieces as they come, and return them joined."""
    print(printable(opening), end="", flush=True)
    text = ""
    for piece in pieces:
        print(printable(piece), end="", flush=True)
        text += piece
    print(flush=True)
    return text


if __name__ == "__main__":
    run(main)
