"""The tokenizer: text to ids and back, with its special tokens and chat template."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from typing import Any

import numpy as np
import tokenizers

from argonne.data.tokenizer.patterns import RARE_BPE_OPTIONS, pre_tokenizer_name
from argonne.errors import UserError

# These fields keep the rest of the Hugging Face files of the same names, as JSON text so that they are hashable.
HF_SETTINGS = ("tokenizer_config", "generation_config")

# A byte-level vocabulary writes the bytes that Latin-1 doesn't print as the characters from 256 on.
_SHIFTED_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))

# Between them, these have every byte that UTF-8 uses for printable text.
_EVERY_SCRIPT = "".join(filter(str.isprintable, map(chr, [*range(0x800), *range(0x800, 0x20000, 0x400)])))


@dataclass(frozen=True, repr=False)
class Tokenizer:
    """A `tokenizers` definition with its special ids. Checkpoints store these fields."""

    definition: str  # the text of a tokenizer.json
    end_id: int  # EOS: ends each document
    begin_id: int | None = None  # BOS: set only if the tokenizer starts each document with it
    pad_id: int | None = None
    stop_ids: tuple[int, ...] = ()  # other tokens that stop generation, such as end-of-turn
    chat_template: str | None = None
    tokenizer_config: str = "{}"  # these two only pass through, to exports
    generation_config: str = "{}"
    document_end_id: int | None = None  # takes the place of `end_id` in pretraining, if the model's config has another

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size}, end_id={self.end_id}, begin_id={self.begin_id})"

    def __getstate__(self) -> dict[str, Any]:
        # A copied backend forgets `encode_special_tokens`, so a copy builds its own.
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.encode_special_tokens = True  # `<eos>` inside a document is plain text
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that affects a document's ids."""
        content = json.dumps([json.loads(self.definition), self.end_id, self.begin_id], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    @cached_property
    def splits_words(self) -> bool:
        """Whether it is a plain byte-level BPE that splits text in a known way, so that each word has its own ids."""
        definition = json.loads(self.backend.to_str())
        model = definition["model"]
        options = *RARE_BPE_OPTIONS, "unk_token", "byte_fallback"
        is_plain = model["type"] == "BPE" and not definition["normalizer"] and not any(map(model.get, options))
        return is_plain and pre_tokenizer_name(definition) is not None

    @cached_property
    def added_texts(self) -> list[bytes]:
        """The added tokens that are matched in a document."""
        added = self.backend.get_added_tokens_decoder().values()
        return [token.content.encode() for token in added if not token.special]

    def encode(self, text: str) -> list[int]:
        """Encode text without adding a begin or an end token."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode text as the start of a document, the way that training did."""
        ids = self.encode(text)
        return [self.begin_id, *ids] if self.begin_id is not None else ids or [self.end_id]

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(id_) for id_ in ids], skip_special_tokens=False)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """The UTF-8 bytes of text that each id stands for. Special tokens stand for none."""
        definition = json.loads(self.definition)
        byte_level = "ByteLevel" in json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])
        texts = np.full(self.vocab_size, b"", dtype=object)
        for token, id_ in self.backend.get_vocab().items():
            if byte_level:  # each character stands for one byte
                texts[id_] = token.translate(_SHIFTED_BYTES).encode("latin-1", "replace")
            elif re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):  # SentencePiece's raw byte
                texts[id_] = bytes.fromhex(token[3:5])
            else:
                texts[id_] = token.replace("▁", " ").encode()
        for id_, added in self.backend.get_added_tokens_decoder().items():
            texts[id_] = b"" if added.special else added.content.encode()
        return texts

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        return np.fromiter(map(len, self.token_bytes), np.int64)

    def count_bytes(self, previous: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The bytes of text that each of `ids` adds after its `previous` one. Both are [..., time]."""
        lengths = self.byte_lengths[ids]
        first, second, third = (self.backend.token_to_id(f"<0x{byte:X}>") or -1 for byte in "▁".encode())
        ends_space = (previous == second) & (ids == third)  # a space that has no token is the three bytes of ▁
        ends_space[..., 1:] &= previous[..., :-1] == first
        lengths -= 2 * ends_space
        if self.byte_lengths[self.encode("a")].sum() > 1:  # it puts a space before each text
            opening = self.end_id if self.begin_id is None else self.begin_id
            lengths -= (previous == opening) & (lengths > 0)
        return lengths

    def check_characters(self, text: str, where: object) -> None:
        """Refuse a text with characters that have no token, not even for their bytes or for the unknown."""
        if self._covers_every_script:
            return
        visible = (char for char in dict.fromkeys(text) if char.isprintable() or char in "\t\n")
        if lost := "".join(filterfalse(self._covers, visible)):
            raise UserError(
                f"{where} has characters that the tokenizer would drop, having no token for them: {lost[:40]!r}. "
                "Remove them, or use a --tokenizer that has them."
            )

    @cached_property
    def _covers_every_script(self) -> bool:
        return self._covers(_EVERY_SCRIPT + "\t\n")

    def _covers(self, text: str) -> bool:
        try:
            self._strict_backend.encode(text)
        except Exception:  # `tokenizers` raises a bare Exception
            return False
        return True

    @cached_property
    def _strict_backend(self) -> tokenizers.Tokenizer:
        """A BPE with no unknown token drops what it doesn't know, and one whose unknown token is missing raises."""
        backend = tokenizers.Tokenizer.from_str(self.definition)
        if isinstance(backend.model, tokenizers.models.BPE) and not backend.model.unk_token:
            backend.model.unk_token = "a token that no vocabulary has"
        return backend
