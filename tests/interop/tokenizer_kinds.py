"""Small tokenizers of each kind that llama.cpp implements, trained on text where the kinds differ."""

import io
import json
from dataclasses import replace

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import load_tokenizer
from argonne.data.tokenizer.train import train_tokenizer

AWKWARD = [
    "It's 1234567 o'clock, I'LL pay $3.50 for 007 ½ ٣٤٥!!",
    "two  spaces,   three\t\ttabs \n\n\r\n  and a trailing one ",
    "雪が降る。东京2024年 한국어 café naïve",
    "🙂🙂 👨‍👩‍👧 🇳🇱\u00a0x_y(z)={a:[1]};\n",
    "किताबें, भाषाएँ। สวัสดีครับ x\u0301's ذَهَبَ \u0301a !\u0301? 1\ufe0f\u20e3 ❤\ufe0f.\n",
]


def trained(*splits, ignore_merges=False):
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(list(splits)), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<end>", "<begin>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(AWKWARD, trainer)
    return Tokenizer(backend.to_str(), end_id=0)


def split_by_regex(digits, **options):
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
    regex = Regex(words + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return trained(pre_tokenizers.Split(regex, "isolated"), as_bytes, **options)


def edited(tokenizer, model=(), **parts):
    definition = json.loads(tokenizer.definition) | parts
    return replace(tokenizer, definition=json.dumps(definition | {"model": definition["model"] | dict(model)}))


def sentencepiece(folder):
    """As transformers converts a tokenizer.model today: with a Metaspace."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(AWKWARD[:3]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return load_tokenizer(folder)


def llama2(folder):
    """As Llama 2's own tokenizer.json has it: with a normalizer."""
    backend = tokenizers.Tokenizer.from_str((tokenizer := sentencepiece(folder)).definition)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return edited(replace(tokenizer, definition=backend.to_str()), pre_tokenizer=None)


def gemma3(folder):
    """With no space before a text, a split that finds nothing, and runs of spaces and line ends as added tokens."""
    backend = tokenizers.Tokenizer.from_str((tokenizer := sentencepiece(folder)).definition)
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("▁▁", "\n\n")])
    return replace(tokenizer, definition=backend.to_str())


def tekken(_):
    upper, lower = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = [r"[^\r\n\p{L}\p{N}]?" + word for word in (f"{upper}*{lower}+", f"{upper}+{lower}*")]
    regex = Regex("|".join([*words, r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"]))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return trained(pre_tokenizers.Split(regex, "isolated"), as_bytes, ignore_merges=True)


KINDS = {  # how to make each in a folder, and llama.cpp's name for its pre-tokenizer
    "ours": (lambda _: train_tokenizer(AWKWARD * 2, 400), "qwen35"),
    "ours, in 0.2.0": (lambda _: train_tokenizer(AWKWARD * 2, 400, version=2), "gpt-2"),
    "no merges": (lambda _: train_tokenizer(["a"], 261), "qwen35"),
    "smollm": (lambda _: trained(pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)), "smollm"),
    "llama3": (lambda _: replace(split_by_regex("{1,3}", ignore_merges=True), begin_id=1), "llama-bpe"),
    "llama3, always merging": (lambda _: split_by_regex("{1,3}"), "dbrx"),
    "qwen": (lambda _: edited(split_by_regex(""), normalizer={"type": "NFC"}), "qwen2"),
    "sentencepiece": (sentencepiece, None),
    "llama2": (llama2, None),
    "gemma3": (gemma3, None),
    "tekken": (tekken, "tekken"),
}
