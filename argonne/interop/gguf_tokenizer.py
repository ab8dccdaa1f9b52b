"""A tokenizer as GGUF metadata. llama.cpp has its own tokenizers, so one that they can't reproduce is refused."""

import json
import re
from typing import Any, NoReturn

from gguf import GGUFWriter, TokenType

from argonne.console import warn
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.patterns import RARE_BPE_OPTIONS, Definition, pre_tokenizer_name, steps_of
from argonne.data.tokenizer.settings import generation_config, own_tokens, set_statement, tokenizer_config
from argonne.errors import UserError

_SPACE = "▁"  # as SentencePiece writes it
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# llama.cpp reads no list of stop tokens, but it ends generation at the token in each of these roles.
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


def add_tokenizer(writer: GGUFWriter, tokenizer: Tokenizer, rows: int) -> None:
    """Add the vocabulary for an embedding of `rows` rows, the special tokens, chat templates and sampling defaults."""
    definition = json.loads(tokenizer.backend.to_str())  # in the library's current format, with every default filled in
    model = definition["model"]
    if model["type"] != "BPE":
        _refuse(f"it is a {model['type']} model, not a BPE")
    for option in RARE_BPE_OPTIONS:
        if model[option]:
            _refuse(f"its BPE sets {option}")
    _check_added_tokens(tokenizer)

    tokens = [tokenizer.backend.id_to_token(id_) for id_ in range(rows)]
    writer.add_token_list([f"[PAD{id_}]" if token is None else token for id_, token in enumerate(tokens)])
    writer.add_token_types(_token_types(tokenizer, tokens, model["byte_fallback"]))
    if any(step["type"] == "ByteLevel" for step in steps_of(definition["pre_tokenizer"])):
        _add_byte_level(writer, definition)
    else:
        _add_sentencepiece(writer, definition, tokens)
    _add_special_ids(writer, tokenizer)
    _add_chat_templates(writer, tokenizer)
    _add_sampling(writer, generation_config(tokenizer))


def _refuse(reason: str) -> NoReturn:
    raise UserError(
        f"llama.cpp can't reproduce this model's tokenizer: {reason}. Export a Hugging Face folder instead."
    )


def _describe(steps: list[Definition]) -> str:
    return " then ".join(json.dumps(step, ensure_ascii=False) for step in steps) or "none"


def _check_added_tokens(tokenizer: Tokenizer) -> None:
    """Refuse the matching flags that GGUF can't store. A special token's matter only if the chat template uses it."""
    template = tokenizer.chat_template or ""
    named = own_tokens(tokenizer)
    for token in tokenizer.backend.get_added_tokens_decoder().values():
        spellings = [token.content, *(name for name, text in named.items() if text == token.content)]
        for flag in ("lstrip", "rstrip", "single_word"):
            if getattr(token, flag) and (not token.special or any(text in template for text in spellings)):
                _refuse(f"its token {token.content!r} sets {flag}")


def _token_types(tokenizer: Tokenizer, tokens: list[str | None], byte_fallback: bool) -> list[TokenType]:
    added = tokenizer.backend.get_added_tokens_decoder()

    def type_of(id_: int, token: str | None) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if id_ in (tokenizer.begin_id, tokenizer.end_id):
            return TokenType.CONTROL
        if id_ in added and token.strip(_SPACE):  # Gemma adds runs of spaces, which llama.cpp would print as they are
            return TokenType.CONTROL if added[id_].special or id_ in tokenizer.stop_ids else TokenType.USER_DEFINED
        return TokenType.BYTE if byte_fallback and _BYTE.fullmatch(token) else TokenType.NORMAL

    return [type_of(id_, token) for id_, token in enumerate(tokens)]


def _add_byte_level(writer: GGUFWriter, definition: Definition) -> None:
    normalizers = steps_of(definition["normalizer"])
    steps = steps_of(definition["pre_tokenizer"])
    if normalizers not in ([], [{"type": "NFC"}]):
        _refuse(f"its normalizer is {_describe(normalizers)}")
    ignore_merges = definition["model"]["ignore_merges"]
    name = pre_tokenizer_name(definition)
    if name is None:
        _refuse(f"its pre-tokenizer is {_describe(steps)}{', with ignore_merges' * ignore_merges}")
    if normalizers:  # Qwen's
        warn("llama.cpp skips this tokenizer's NFC normalization, so decomposed accents will get other ids there.")
    if name == "tekken":
        warn("llama.cpp knows only ASCII's capitals in this tokenizer's pattern, so other scripts may get other ids.")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    # llama.cpp needs at least one merge. One with an empty half never applies.
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]] or ["a "])


def _add_sentencepiece(writer: GGUFWriter, definition: Definition, tokens: list[str | None]) -> None:
    """llama.cpp joins whichever two neighbours make the token with the highest score, so scores stand in for merges."""
    model = definition["model"]
    steps = steps_of(definition["normalizer"]) + steps_of(definition["pre_tokenizer"])
    pieces = model["vocab"].keys() - {token["content"] for token in definition["added_tokens"]}
    match steps:
        case _ if steps in ([_REPLACE], [_REPLACE, _SPLIT], [_PREPEND, _REPLACE]):  # Gemma's split finds no space
            prefix = _PREPEND in steps
        case [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}]:
            prefix = scheme != "never"
            if splits and any(_SPACE in piece[1:] for piece in pieces):
                _refuse("its Metaspace splits at each space, though some tokens span one")
        case _:
            _refuse(f"its normalizer and pre-tokenizer are {_describe(steps)}")
    if not model["byte_fallback"] or sum(bool(_BYTE.fullmatch(token)) for token in model["vocab"]) < 256:
        _refuse("it is neither byte-level nor has a byte_fallback for every byte")
    if model["ignore_merges"]:
        _refuse("its BPE sets ignore_merges")
    merges = set(map(tuple, model["merges"]))
    for piece in sorted(pieces):
        for cut in range(1, len(piece)):
            pair = (piece[:cut], piece[cut:])
            if pieces.issuperset(pair) and pair not in merges:
                _refuse(f"unlike a SentencePiece model, it has no merge that joins {pair[0]!r} and {pair[1]!r}")
    if prefix and _PREPEND not in steps:
        warn(
            "llama.cpp puts a space before every text and after every special token, as SentencePiece does. This "
            "tokenizer's Metaspace leaves some of those out, so chats and texts that open with a space get other ids."
        )
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(prefix)


def _add_special_ids(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    stops = list(dict.fromkeys([tokenizer.end_id, *tokenizer.stop_ids]))
    for role, stop in zip(_STOP_ROLES, stops, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", stop)
    if rest := [repr(tokenizer.decode([id_])) for id_ in stops[len(_STOP_ROLES) :]]:
        warn(f"llama.cpp takes {len(_STOP_ROLES)} stop tokens from a file. Give it these too: {', '.join(rest)}.")
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama's key

    settings = tokenizer_config(tokenizer)
    for name, add in ("unk_token", writer.add_unk_token_id), ("pad_token", writer.add_pad_token_id):
        if isinstance(token := settings.get(name), str) and (id_ := tokenizer.backend.token_to_id(token)) is not None:
            add(id_)
    # Always set, since llama.cpp would assume another model's. `encode_prompt` gives an empty prompt the same id.
    writer.add_bos_token_id(tokenizer.end_id if tokenizer.begin_id is None else tokenizer.begin_id)
    writer.add_add_bos_token(tokenizer.begin_id is not None)
    writer.add_add_eos_token(False)


def _add_chat_templates(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    templates = list(tokenizer_config(tokenizer).get("chat_template", ()))
    if template := tokenizer.chat_template:
        # llama.cpp always gives a template a `bos_token`, and never a `pad_token`.
        variables = {"bos_token": ""} if tokenizer.begin_id is None else {}
        variables |= {name: token for name, token in own_tokens(tokenizer).items() if name == "pad_token"}
        opening = "".join(set_statement(name, token) for name, token in variables.items() if name in template)
        templates.append({"name": "default", "template": opening + template})
    writer.add_chat_template(templates)


def _add_sampling(writer: GGUFWriter, settings: dict[str, Any]) -> None:
    for name, key in _SAMPLING.items():
        if isinstance(settings.get(name), int | float):
            writer.add_float32(f"general.sampling.{key}", settings[name])
    if isinstance(settings.get("top_k"), int):
        writer.add_sampling_top_k(settings["top_k"])
