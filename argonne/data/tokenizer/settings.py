"""tokenizer_config.json and generation_config.json. Argonne uses little of them, and keeps the rest for its exports."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import read_json

Settings = dict[str, Any]

# Left out of exports: settings that tokenizer.json replaces, that would load code, or that name the original files.
_NOT_KEPT = re.compile(
    r"""tokenizer_class | auto_map | processor_class | backend | added_tokens_decoder | add_[be]os_token | vocab_size
    | fix_mistral_regex | init_inputs | .*_files? | _?name_or_path | is_local | local_files_only""",
    re.VERBOSE,
)
# Before generation_config.json existed, these were fields of config.json.
_GENERATION_FIELDS = re.compile(
    r""".*(bos|eos|pad)_token_id | (min|max)_(length|new_tokens) | do_sample | temperature | top_[kp] | (min|typical)_p
    | .*_penalty | num_beam.* | early_stopping | num_return_sequences | .*no_repeat_ngram_size | remove_invalid_values
    | bad_words_ids | .*suppress_tokens | use_cache""",
    re.VERBOSE,
)
# What transformers' tokenizer classes assume. An export names the generic class, so it has to spell these out.
_QWEN_DEFAULTS = {"unk_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
_CLASS_DEFAULTS = {
    "gpt2": {"unk_token": "<|endoftext|>", "bos_token": "<|endoftext|>"},
    "llama": {"unk_token": "<unk>", "bos_token": "<s>", "padding_side": "left"},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS,
}


def read_tokenizer_config(folder: Path) -> Settings:
    """tokenizer_config.json and special_tokens_map.json together, with each special token as plain text."""
    settings = read_json(folder / "tokenizer_config.json")
    older = read_json(folder / "special_tokens_map.json")
    settings = older | settings if "added_tokens_decoder" in settings else settings | older  # transformers' precedence
    return settings | {name: _as_text(settings[name]) for name in settings if name.endswith(("_token", "_tokens"))}


def _as_text(tokens: Any) -> Any:
    if isinstance(tokens, dict):
        return tokens.get("content", {name: _as_text(token) for name, token in tokens.items()})
    return list(map(_as_text, tokens)) if isinstance(tokens, list) else tokens


def read_stop_ids(*paths: Path) -> list[int]:
    """The `eos_token_id` of the first file that has one."""
    for path in paths:
        if (stops := read_json(path).get("eos_token_id")) is not None:
            if not all(type(id_) is int for id_ in _as_list(stops)):
                raise UserError(f"eos_token_id in {path} is {stops!r}, but must be an id or a list of ids.")
            return _as_list(stops)
    return []


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def named_tokens(settings: Settings) -> dict[str, str]:
    """The special tokens that have a name, such as `unk_token`. transformers gives them to a chat template."""
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, dict):
        named |= extra
    return {name: token for name, token in named.items() if isinstance(token, str) and name.isidentifier()}


def special_tokens(settings: Settings) -> list[str]:
    """The named special tokens, and those that are only listed."""
    listed = _as_list(settings.get("additional_special_tokens")) + _as_list(settings.get("extra_special_tokens"))
    return [*named_tokens(settings).values(), *(token for token in listed if isinstance(token, str))]


def keep_settings(tokenizer: Tokenizer, settings: Settings, folder: Path) -> Tokenizer:
    """Store in `tokenizer` whatever the files in `folder` say beyond its own fields."""
    model = read_json(folder / "config.json")
    kind = str(settings.get("tokenizer_class") or model.get("model_type"))
    family = re.sub(r"tokenizer(fast)?|_moe", "", kind.lower())
    assumed = _CLASS_DEFAULTS.get(family, {})
    if all(tokenizer.backend.token_to_id(token) is not None for token in named_tokens(assumed).values()):
        settings = assumed | settings
    settings = {name: value for name, value in settings.items() if not _NOT_KEPT.fullmatch(name)}

    if (folder / "generation_config.json").exists():
        generation = read_json(folder / "generation_config.json")
        generation = {name: value for name, value in generation.items() if not name.startswith(("_", "transformers_"))}
    else:
        generation = {name: value for name, value in model.items() if _GENERATION_FIELDS.fullmatch(name)}
    if generation:
        generation = {"bos_token_id": None, "pad_token_id": None} | generation
    whole = replace(tokenizer, tokenizer_config=json.dumps(settings), generation_config=json.dumps(generation))
    return replace(
        tokenizer,
        tokenizer_config=_difference(tokenizer_config(whole), tokenizer_config(tokenizer)),
        generation_config=_difference(generation_config(whole), generation_config(tokenizer)),
        chat_template=_rebind(tokenizer.chat_template, whole, for_transformers=False),
    )


def _difference(values: Settings, known: Settings) -> str:
    return json.dumps({name: value for name, value in values.items() if (name, value) not in known.items()})


def inherit_settings(tokenizer: Tokenizer, base: Tokenizer) -> Tokenizer:
    """An adapter's tokenizer with its base's stop ids and settings, which PEFT doesn't save with an adapter."""
    stops = dict.fromkeys([*tokenizer.stop_ids, base.end_id, *base.stop_ids])
    return replace(
        tokenizer,
        stop_ids=tuple(id_ for id_ in stops if id_ != tokenizer.end_id and id_ < tokenizer.vocab_size),
        tokenizer_config=json.dumps(json.loads(base.tokenizer_config) | json.loads(tokenizer.tokenizer_config)),
        generation_config=json.dumps(json.loads(base.generation_config) | json.loads(tokenizer.generation_config)),
    )


def for_documents(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with the end token that its model's documents had. A chat's turns still end as they did."""
    end_id = tokenizer.document_end_id
    if end_id is None:
        return tokenizer
    template = tokenizer.chat_template
    if template and "eos_token" in template:
        template = set_statement("eos_token", own_tokens(tokenizer)["eos_token"]) + template
    stop_ids = tuple(id_ for id_ in (tokenizer.end_id, *tokenizer.stop_ids) if id_ != end_id)
    return replace(tokenizer, end_id=end_id, stop_ids=stop_ids, chat_template=template, document_end_id=None)


def is_same_tokenizer(named: Tokenizer, stored: Tokenizer) -> bool:
    """Whether a model that was trained with `named` would have `stored`."""
    return stored.fingerprint in (named.fingerprint, for_documents(named).fingerprint)


def with_longer_context(tokenizer: Tokenizer, block_size: int) -> Tokenizer:
    """Raise `model_max_length`, at which transformers truncates, for a model whose context has been extended."""
    settings = json.loads(tokenizer.tokenizer_config)
    if isinstance(length := settings.get("model_max_length"), int) and length < block_size:
        return replace(tokenizer, tokenizer_config=json.dumps(settings | {"model_max_length": block_size}))
    return tokenizer


def tokenizer_config(tokenizer: Tokenizer) -> Settings:
    """The contents of an export's tokenizer_config.json."""
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the only class that uses tokenizer.json unchanged
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return defaults | json.loads(tokenizer.tokenizer_config) | own_tokens(tokenizer)


def generation_config(tokenizer: Tokenizer) -> Settings:
    """The contents of an export's generation_config.json."""
    ours = special_ids(tokenizer)
    values = ours | json.loads(tokenizer.generation_config)
    if set(_as_list(values["eos_token_id"])) != set(_as_list(ours["eos_token_id"])):  # else keep the base's order
        values["eos_token_id"] = ours["eos_token_id"]
    return values


def special_ids(tokenizer: Tokenizer) -> Settings:
    """The BOS, EOS and padding ids for transformers' generation config."""
    stops = list(dict.fromkeys([for_documents(tokenizer).end_id, tokenizer.end_id, *tokenizer.stop_ids]))
    return {
        "bos_token_id": tokenizer.end_id if tokenizer.begin_id is None else tokenizer.begin_id,
        "eos_token_id": stops if len(stops) > 1 else stops[0],
        "pad_token_id": tokenizer.end_id if tokenizer.pad_id is None else tokenizer.pad_id,
    }


def own_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """The named tokens that Argonne gives to a chat template."""
    roles = {"bos_token": tokenizer.begin_id, "eos_token": tokenizer.end_id, "pad_token": tokenizer.pad_id}
    return {role: tokenizer.backend.id_to_token(id_) or "" for role, id_ in roles.items() if id_ is not None}


def set_statement(name: str, text: str) -> str:
    """A line of Jinja that sets a variable, and renders as nothing."""
    return f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n"


def exported_template(tokenizer: Tokenizer) -> str | None:
    """The chat template, such that transformers renders it as Argonne does."""
    return _rebind(tokenizer.chat_template, tokenizer, for_transformers=True)


def _rebind(template: str | None, tokenizer: Tokenizer, for_transformers: bool) -> str | None:
    """Make a template render the same after it moves between transformers and Argonne. Moving it back undoes this.

    Only transformers defines a token such as a `bos_token` that documents don't start with. So a template that comes
    from there has to set it, and one that goes there has to blank it.
    """
    for name, token in named_tokens(json.loads(tokenizer.tokenizer_config)).items():
        if template and name not in own_tokens(tokenizer) and re.search(rf"\b{name}\b", template):
            defined = set_statement(name, token)
            blank = set_statement(name, "")
            old, new = (defined, blank) if for_transformers else (blank, defined)
            template = template.replace(old, "", 1) if old in template else new + template
    return template
