"""A tokenizer's files, as Hugging Face lays them out."""

import json
import os
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import processors

from argonne.console import warn
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer_conversion import from_merges, from_sentencepiece
from argonne.errors import UserError
from argonne.fetch import fetch_folder
from argonne.files import read_json, write_text

TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE,
    "generation_config.json",
    "config.json",
)
OLDER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")  # read if tokenizer.json is absent

_END_TOKENS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "<|im_end|>", "[SEP]")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(source: str | Path) -> Tokenizer:
    """From a tokenizer's file, a folder or a Hub id."""
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        if path.name in (*TOKENIZER_FILES, *OLDER_FILES):
            return load_tokenizer(path.parent.absolute())
        if path.suffix == ".model":
            raise UserError(f"{path} must be named tokenizer.model, in a folder that has no tokenizer.json. Rename it.")
        return _assemble(path, _read_text(path), None)  # the settings beside it describe some other file
    folder = fetch_folder(source, TOKENIZER_FILES)
    if not (folder / "tokenizer.json").exists():
        folder = fetch_folder(source, (*TOKENIZER_FILES, *OLDER_FILES))
    if tokenizer := read_tokenizer(folder):
        return tokenizer
    raise UserError(
        f"{source} has no tokenizer: it needs tokenizer.json, tokenizer.model, or vocab.json and merges.txt."
    )


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer in a local folder, if it has one."""
    if os.path.lexists(path := folder / "tokenizer.json"):
        return _assemble(path, _read_text(path), folder)
    if (path := folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        named = [_spelling(token) for role, token in _read_settings(folder)[0].items() if role.endswith("_token")]
        special = [token for token in (*named, *_END_TOKENS) if isinstance(token, str)]
        return _assemble(path, from_merges(folder, _read_text(folder / "merges.txt"), special), folder)
    if (path := folder / "tokenizer.model").exists():
        return _assemble(path, from_sentencepiece(path), folder)
    return None


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Write what `AutoTokenizer` loads, and the generation_config.json that holds the stop ids."""
    roles = {"bos_token": tokenizer.begin_id, "eos_token": tokenizer.end_id, "pad_token": tokenizer.pad_id}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the one class that takes tokenizer.json as it stands
        **{role: tokenizer.backend.id_to_token(id_) for role, id_ in roles.items() if id_ is not None},
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / "tokenizer.json", _definition_for_others(tokenizer))
    write_text(folder / "tokenizer_config.json", json.dumps(settings, indent=2) + "\n")
    write_text(folder / "generation_config.json", json.dumps(special_ids(tokenizer), indent=2) + "\n")
    (folder / "special_tokens_map.json").unlink(missing_ok=True)  # an earlier tokenizer's would override ours
    if tokenizer.chat_template is None:
        (folder / TEMPLATE).unlink(missing_ok=True)
    else:
        write_text(folder / TEMPLATE, tokenizer.chat_template)


def special_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """What transformers starts an empty prompt with, stops at and pads with."""
    stops = list(dict.fromkeys([tokenizer.end_id, *tokenizer.stop_ids]))
    return {
        "bos_token_id": tokenizer.end_id if tokenizer.begin_id is None else tokenizer.begin_id,
        "eos_token_id": stops if len(stops) > 1 else stops[0],
        "pad_token_id": tokenizer.end_id if tokenizer.pad_id is None else tokenizer.pad_id,
    }


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} can't be read as text: {error}. Give a tokenizer.json or its folder.") from error


def _assemble(path: Path, definition: str, folder: Path | None) -> Tokenizer:
    """Join a definition with what the files beside it say about special tokens and chats."""
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer: {error}. Give a tokenizer.json or its folder.") from error
    settings, stops = _read_settings(folder) if folder else ({}, [])
    if _add_listed_tokens(backend, settings, path):
        definition = backend.to_str()

    def id_of(role: str) -> int | None:
        token = _spelling(settings.get(role))
        if token is not None and (not isinstance(token, str) or backend.token_to_id(token) is None):
            raise UserError(f"{role} is {token!r}, which {path} doesn't have. Correct it in tokenizer_config.json.")
        return None if token is None else backend.token_to_id(token)

    stops = [
        id_ for id_ in stops if 0 <= id_ < 2**32 and backend.id_to_token(id_) is not None
    ]  # others are never sampled
    ends = [id_ for id_ in (id_of("eos_token"), *stops, *map(backend.token_to_id, _END_TOKENS)) if id_ is not None]
    if not ends:
        raise UserError(
            f"{path} has no token to end a document with. Add one, such as {_END_TOKENS[0]}, "
            'or name one as "eos_token" in a tokenizer_config.json beside a tokenizer.json.'
        )
    before, _ = _added_around(backend)
    if len(before) > 1:
        raise UserError(f"{path} puts {len(before)} tokens before every text, and Argonne supports at most one.")
    begin_id = before[0] if before else id_of("bos_token") if settings.get("add_bos_token") else None
    template = _read_template(folder, settings) if folder else None
    if template and "bos_token" in template and begin_id is None and (named := id_of("bos_token")) is not None:
        # This tokenizer opens chats with a token that it doesn't put before documents, so the template must carry it.
        template = f"{{%- set bos_token = {json.dumps(backend.id_to_token(named), ensure_ascii=False)} %}}{template}"
    stop_ids = tuple(id_ for id_ in dict.fromkeys(stops) if id_ != ends[0])
    return Tokenizer(definition, ends[0], begin_id, id_of("pad_token"), stop_ids, template)


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _read_settings(folder: Path) -> tuple[dict[str, Any], list[int]]:
    """The tokenizer's settings, and the ids that the model's settings stop generation at."""
    settings = read_json(folder / "tokenizer_config.json")
    older = read_json(folder / "special_tokens_map.json")
    settings = older | settings if "added_tokens_decoder" in settings else settings | older  # as transformers has it
    for path in (folder / "generation_config.json", folder / "config.json"):
        if (stops := read_json(path).get("eos_token_id")) is not None:
            ids = stops if isinstance(stops, list) else [stops]
            if not all(type(id_) is int for id_ in ids):
                raise UserError(f"eos_token_id in {path} is {stops!r}, but must be an id or a list of ids.")
            return settings, ids
    return settings, []


def _add_listed_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], path: Path) -> bool:
    """Add the tokens that only tokenizer_config.json lists, as transformers does. Returns whether there were any."""
    try:
        listed = {
            int(id_): tokenizers.AddedToken(
                token["content"], **{key: token[key] for key in _TOKEN_FLAGS if key in token}
            )
            for id_, token in (settings.get("added_tokens_decoder") or {}).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"added_tokens_decoder in the tokenizer_config.json beside {path} is malformed.") from error
    missing = sorted(listed.keys() - backend.get_added_tokens_decoder().keys())
    backend.add_tokens([listed[id_] for id_ in missing])
    for id_ in missing:
        if backend.token_to_id(listed[id_].content) != id_:
            raise UserError(f"{path} and its tokenizer_config.json disagree on the id of {listed[id_].content!r}.")
    return bool(missing)


def _read_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / TEMPLATE).exists():
        return _read_text(folder / TEMPLATE)
    template = settings.get("chat_template")
    if isinstance(template, list) and all(isinstance(item, dict) for item in template):
        named = {str(item.get("name")): item.get("template") for item in template}
        template = named.pop("default", None)
        if named:
            warn(f"only the default chat template in {folder} is used, not: {', '.join(named)}.")
    if template is not None and not isinstance(template, str):
        raise UserError(f"chat_template in {folder / 'tokenizer_config.json'} must be text.")
    return template


def _added_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer puts before a text and after it. Turns its padding and truncation off."""
    backend.no_padding()
    backend.no_truncation()
    probe = backend.encode(backend.id_to_token(max(backend.get_vocab().values(), default=0)) or "")
    own = [position for position, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])


def _definition_for_others(tokenizer: Tokenizer) -> str:
    """A definition that, left to itself, encodes a prompt as we do: the begin token, the text, and no more."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    limited = backend.padding or backend.truncation
    before = [] if tokenizer.begin_id is None else [tokenizer.begin_id]
    if _added_around(backend) == (before, []):
        return backend.to_str() if limited else tokenizer.definition
    opening = ["begin"] * len(before)
    backend.post_processor = processors.TemplateProcessing(
        single=[*opening, "$A"],
        pair=[*opening, "$A", *opening, "$B"],
        special_tokens=[{"id": "begin", "ids": [id_], "tokens": [backend.id_to_token(id_)]} for id_ in before],
    )
    return backend.to_str()
