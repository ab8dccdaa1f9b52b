"""The text of a tokenizer.json, made from the older files that some folders have in its place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from argonne.errors import UserError, import_extra
from argonne.files import read_json

_PLAIN_CLASSES = (None, "GPT2Tokenizer", "GPT2TokenizerFast", "PreTrainedTokenizerFast", "TokenizersBackend")


def from_merges(folder: Path, merges_text: str, special_tokens: Sequence[str]) -> str:
    """From vocab.json and merges.txt: a byte-level BPE that splits words as GPT-2 does, unless the folder says not."""
    if read_json(folder / "tokenizer_config.json").get("tokenizer_class") not in _PLAIN_CLASSES:
        return _convert(folder / "vocab.json", "AutoTokenizer").to_str()
    vocabulary = read_json(folder / "vocab.json")
    lines = [line for line in merges_text.splitlines() if line.strip() and not line.startswith("#version")]
    merges: list[Any] = [tuple(line.split()) for line in lines]
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"vocab.json and merges.txt in {folder} don't make a tokenizer: {error}.") from error
    for token in vocabulary.keys() - {"".join(merge) for merge in merges} - set(special_tokens):
        if any(token[:cut] in vocabulary and token[cut:] in vocabulary for cut in range(1, len(token))):
            raise UserError(f"merges.txt in {folder} is cut short: no merge in it makes {token!r}. Copy it again.")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([token for token in special_tokens if token in vocabulary])
    return backend.to_str()


def from_sentencepiece(path: Path) -> str:
    """From tokenizer.model. The result is checked, since transformers converts a kind it doesn't expect wrongly."""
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
