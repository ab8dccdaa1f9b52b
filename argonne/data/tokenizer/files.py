"""Loading and saving a tokenizer in Hugging Face's layout, and converting the older formats."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.settings import (
    Settings,
    exported_template,
    generation_config,
    keep_settings,
    read_stop_ids,
    read_tokenizer_config,
    special_tokens,
    tokenizer_config,
)
from argonne.errors import UserError, import_extra
from argonne.files import read_json, remove, write_json, write_text
from argonne.hub import fetch_folder

TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE,
    NAMED_TEMPLATES,
    "generation_config.json",
    "config.json",
)
OLDER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")  # read if tokenizer.json is absent
# Left over from another tokenizer, these would override what `save_tokenizer` writes.
OVERRIDING_FILES = (TEMPLATE, "additional_chat_templates", "special_tokens_map.json", "added_tokens.json")

_DOCUMENT_ENDS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]")
_END_TOKENS = (*_DOCUMENT_ENDS, "<|im_end|>", "[SEP]")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_PLAIN_CLASSES = (None, "GPT2Tokenizer", "GPT2TokenizerFast", "PreTrainedTokenizerFast", "TokenizersBackend")


def load_tokenizer(source: str | Path) -> Tokenizer:
    """Load a tokenizer from its file, a folder or a Hub id."""
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        if path.name in (*TOKENIZER_FILES, *OLDER_FILES):
            return load_tokenizer(path.parent.absolute())
        if path.suffix == ".model":
            raise UserError(f"{path} must be named tokenizer.model, in a folder that has no tokenizer.json. Rename it.")
        return _assemble(path, _read_text(path), None)  # config files beside it belong to another tokenizer
    folder = fetch_folder(source, TOKENIZER_FILES)
    if not (folder / "tokenizer.json").exists():
        folder = fetch_folder(source, (*TOKENIZER_FILES, *OLDER_FILES))
    if tokenizer := read_tokenizer(folder):
        return replace(tokenizer, generation_config="{}")  # those settings are for the model that it came with
    raise UserError(
        f"{source} has no tokenizer: it needs tokenizer.json, tokenizer.model, or vocab.json and merges.txt."
    )


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer in a local folder, if it has one."""
    if os.path.lexists(path := folder / "tokenizer.json"):
        return _assemble(path, _read_text(path), folder)
    if (path := folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return _assemble(path, _from_merges(folder), folder)
    if (path := folder / "tokenizer.model").exists():
        return _assemble(path, _from_sentencepiece(path), folder)
    return None


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Write what `AutoTokenizer` and `GenerationConfig` load."""
    settings = tokenizer_config(tokenizer)
    template = exported_template(tokenizer)
    folder.mkdir(parents=True, exist_ok=True)
    for name in OVERRIDING_FILES:
        remove(folder / name)
    if template is not None and "chat_template" in settings:  # a file would hide the named templates listed there
        settings["chat_template"] = [{"name": "default", "template": template}, *settings["chat_template"]]
    elif template is not None:
        write_text(folder / TEMPLATE, template)
    write_text(folder / "tokenizer.json", _portable_definition(tokenizer))
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "generation_config.json", generation_config(tokenizer))


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} can't be read as text: {error}. Give a tokenizer.json or its folder.") from error


def _assemble(path: Path, definition: str, folder: Path | None) -> Tokenizer:
    """Build a Tokenizer from a definition, with the special tokens and the chat template named in `folder`."""
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # `tokenizers` raises a bare Exception
        raise UserError(f"{path} is not a tokenizer: {error}. Give a tokenizer.json or its folder.") from error
    settings = read_tokenizer_config(folder) if folder else {}
    stops = read_stop_ids(folder / "generation_config.json", folder / "config.json") if folder else []
    if _add_listed_tokens(backend, settings, path, folder):
        definition = backend.to_str()
    sides = {"padding_side": backend.padding, "truncation_side": backend.truncation}
    settings = {name: limit["direction"] for name, limit in sides.items() if limit} | settings

    def id_of(role: str, required: bool = True) -> int | None:
        token = settings.get(role)
        id_ = backend.token_to_id(token) if isinstance(token, str) else None
        if required and id_ is None and token is not None:
            raise UserError(f"{role} is {token!r}, which {path} doesn't have. Correct it in tokenizer_config.json.")
        return id_

    stops = [id_ for id_ in stops if 0 <= id_ < 2**32 and backend.id_to_token(id_) is not None]
    ends = [id_ for id_ in (id_of("eos_token"), *stops, *map(backend.token_to_id, _END_TOKENS)) if id_ is not None]
    if not ends:
        raise UserError(
            f"{path} has no token to end a document with. Add one, such as {_END_TOKENS[0]}, "
            'or name one as "eos_token" in a tokenizer_config.json beside a tokenizer.json.'
        )
    before, _ = _added_around(backend)
    if len(before) > 1:
        raise UserError(f"{path} puts {len(before)} tokens before every text, and Argonne supports at most one.")
    begin_id = next(iter(before), None)
    if not before and settings.get("add_bos_token"):
        begin_id = id_of("bos_token")
    if folder is None:
        return Tokenizer(definition, ends[0], begin_id)

    stop_ids = tuple(id_ for id_ in dict.fromkeys(stops) if id_ != ends[0])
    pad_id = id_of("pad_token", required=False)
    templates = _read_templates(folder, settings.pop("chat_template", None))
    tokenizer = Tokenizer(definition, ends[0], begin_id, pad_id, stop_ids, templates.pop("default", None))
    if templates:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    tokenizer = replace(tokenizer, document_end_id=_document_end(backend, ends[0], folder))
    return keep_settings(tokenizer, settings, folder)


def _document_end(backend: tokenizers.Tokenizer, end_id: int, folder: Path) -> int | None:
    """The end token in config.json, if the tokenizer's own is another kind, such as the end of a turn.

    It must have a usual spelling, since many configs keep the default id of their class.
    """
    usual = set(map(backend.token_to_id, _DOCUMENT_ENDS))
    named = next(iter(read_stop_ids(folder / "config.json")), None)
    return named if named in usual and end_id not in usual else None


def _add_listed_tokens(backend: tokenizers.Tokenizer, settings: Settings, path: Path, folder: Path | None) -> bool:
    """Add the tokens that only the files beside `path` list, as transformers does. Returns whether there were any."""
    source = "tokenizer_config.json"
    entries = settings.get("added_tokens_decoder")
    try:
        if entries is None and folder:
            source = "added_tokens.json"
            special = special_tokens(settings)
            ids = read_json(folder / source)
            entries = {id_: {"content": token, "special": token in special} for token, id_ in ids.items()}
        listed = {
            int(id_): tokenizers.AddedToken(
                token["content"], **{key: token[key] for key in _TOKEN_FLAGS if key in token}
            )
            for id_, token in (entries or {}).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"the list of added tokens in the {source} beside {path} is malformed.") from error
    missing = sorted(listed.keys() - backend.get_added_tokens_decoder().keys())
    backend.add_tokens([listed[id_] for id_ in missing])
    for id_ in missing:
        if backend.token_to_id(listed[id_].content) != id_:
            raise UserError(f"{path} and its {source} disagree on the id of {listed[id_].content!r}.")
    return bool(missing)


def _read_templates(folder: Path, inline: Any) -> dict[str, str]:
    """The chat templates by name. Files override `inline`, which comes from tokenizer_config.json."""
    paths = {path.stem: path for path in sorted(folder.glob(NAMED_TEMPLATES))}
    if (folder / TEMPLATE).exists():
        paths["default"] = folder / TEMPLATE
    if paths or inline is None:
        return {name: _read_text(path) for name, path in paths.items()}
    if isinstance(inline, list) and all(isinstance(item, dict) for item in inline):
        inline = {str(item.get("name")): item.get("template") for item in inline}
    templates = dict(inline) if isinstance(inline, dict) else {"default": inline}
    if not all(isinstance(template, str) for template in templates.values()):
        raise UserError(f"chat_template in {folder / 'tokenizer_config.json'} must be text.")
    return templates


def _added_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer puts before a text and after it. Turns its padding and truncation off."""
    backend.no_padding()
    backend.no_truncation()
    probe = backend.encode(backend.id_to_token(max(backend.get_vocab().values(), default=0)) or "")
    own = [position for position, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])


def _portable_definition(tokenizer: Tokenizer) -> str:
    """A tokenizer.json that makes other libraries encode a prompt as we do: any begin token, then only the text."""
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


def _from_merges(folder: Path) -> str:
    """Convert vocab.json and merges.txt: to GPT-2's byte-level BPE, unless the folder names another class."""
    settings = read_tokenizer_config(folder)
    if settings.get("tokenizer_class") not in _PLAIN_CLASSES:
        return _convert(folder / "vocab.json", "AutoTokenizer").to_str()
    vocabulary = read_json(folder / "vocab.json")  # the library's own reader takes no BOM and no blank line
    if not all(type(id_) is int for id_ in vocabulary.values()):
        raise UserError(f"{folder / 'vocab.json'} must give each token a whole number as its id.")
    lines = _read_text(folder / "merges.txt").splitlines()
    merges: list[Any] = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    try:
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # `tokenizers` raises a bare Exception
        raise UserError(f"vocab.json and merges.txt in {folder} don't make a tokenizer: {error}.") from error
    special = [token for token in (*special_tokens(settings), *_END_TOKENS) if token in vocabulary]
    for token in vocabulary.keys() - map("".join, merges) - set(special):
        if any(token[:cut] in vocabulary and token[cut:] in vocabulary for cut in range(1, len(token))):
            raise UserError(f"merges.txt in {folder} is cut short: no merge in it makes {token!r}. Copy it again.")
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return backend.to_str()


def _from_sentencepiece(path: Path) -> str:
    """Convert tokenizer.model, and check the result, since transformers converts some kinds wrongly."""
    needed_for = _reason(path)
    import_extra("transformers", needed_for)
    import_extra("google.protobuf", needed_for, "protobuf")
    try:
        reference = import_extra("sentencepiece", needed_for).SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise UserError(f"{path} is not a SentencePiece model, or is damaged. Copy it again.") from error
    settings = read_json(path.with_name("tokenizer_config.json"))
    loader = "AutoTokenizer" if settings.get("tokenizer_class") else "LlamaTokenizer"
    backend = _convert(path, loader, add_bos_token=settings.get("add_bos_token", reference.bos_id() >= 0))

    pieces = (reference.id_to_piece(id_) for id_ in range(len(reference)))
    probe = " ".join([word for piece in pieces if (word := piece.lstrip("▁")).isalpha()][:2000])
    if backend.encode(probe, add_special_tokens=False).ids != reference.encode(probe):
        raise UserError(
            f"transformers converts {path} to a tokenizer that gives other ids. Put a tokenizer.json there."
        )
    return backend.to_str()


def _convert(path: Path, loader: str, **options: Any) -> tokenizers.Tokenizer:
    transformers = import_extra("transformers", _reason(path))
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        load = getattr(transformers, loader).from_pretrained
        return load(path.parent, trust_remote_code=False, local_files_only=True, **options).backend_tokenizer
    except Exception as error:  # each of its converters fails in its own way
        raise UserError(f"transformers can't convert {path}: {error}. Put a tokenizer.json there.") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _reason(path: Path) -> str:
    return f"{path.parent} has no tokenizer.json, and converting its {path.name}"
