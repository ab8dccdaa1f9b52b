"""The known ways in which a byte-level BPE splits text into words, and reading them from a tokenizer.json."""

from typing import Any

Definition = dict[str, Any]  # tokenizer.json with every default filled in, or one of its parts

RARE_BPE_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")

# Qwen 3.5's words, which llama.cpp knows. GPT-2's would cut a word at each combining mark, such as a Hindi vowel.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (  # Mistral's, from Nemo on
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# llama.cpp's name for a byte-level BPE, by how it splits text and by its `ignore_merges`.
# words.py relies on the places at which all of them split.
PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_LLAMA3.replace("{1,3}", ""),), False): "qwen2",
    ((WORD_PATTERN,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
}


def steps_of(part: Definition | None) -> list[Definition]:
    """The steps of a normalizer or a pre-tokenizer, with sequences flattened."""
    if part and part["type"] == "Sequence":
        inner = part.get("normalizers", []) + part.get("pretokenizers", [])
        return [step for each in inner for step in steps_of(each)]
    return [part] if part else []


def pre_tokenizer_name(definition: Definition) -> str | None:
    """Its name in `PRE_TOKENIZERS`, if it is one of them."""
    steps = steps_of(definition["pre_tokenizer"])
    if not steps or steps[-1]["type"] != "ByteLevel":
        return None
    rules = tuple(filter(None, map(_split_rule, steps)))
    return PRE_TOKENIZERS.get((rules, definition["model"]["ignore_merges"]))


def _split_rule(step: Definition) -> str | None:
    """How a pre-tokenizer's step splits text. None if it only maps bytes."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel" if step["use_regex"] else None
        case {"type": "Digits", "individual_digits": True}:
            return "Digits"
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}:
            if behavior == "Isolated" or (behavior == "Removed" and invert):  # alike, if every character matches
                return regex
    return "unknown"
