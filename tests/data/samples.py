"""Made-up text, tokenizers of several families, and short ways to prepare and read a corpus."""

import json
import random
from dataclasses import asdict
from functools import cache
from itertools import islice

import numpy as np
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers

from argonne.batch import IGNORE
from argonne.data.corpus import Corpus, prepare_corpus
from argonne.data.options import DATA_VERSION, DataOptions, ReadOptions
from argonne.data.readers.base import SkipCounter
from argonne.data.readers.documents import read_chunks, with_column
from argonne.data.readers.sources import find_files
from argonne.data.store.tokens import TokenStore
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.train import train_tokenizer
from argonne.records import from_dict, from_settings

WORDS = (
    *("the", "a", "river", "stone", "walks", "under", "café", "over", "bright", "slow", "keeps", "don't"),
    *("1999", "42", "night", "small", "of", "and", "雪", "🙂", "(x)", "end."),
)


def prose(words, seed=0):
    rng = random.Random(seed)
    return "".join(rng.choice(WORDS) + rng.choice([" ", " ", " ", ", ", "\n", "\n\n", "  "]) for _ in range(words))


def some_documents(count, seed=0):
    return [prose(3 + index * 7 % 40, seed * 10_000 + index) for index in range(count)]


@cache
def own_tokenizer():
    return train_tokenizer([prose(2000)], 320)


@cache
def family_tokenizer(family):
    """Each has a begin token, and treats the start of a text in its own way."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    if family == "prepend":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif family == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    elif family == "prefix space":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        words = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
        backend.pre_tokenizer = pre_tokenizers.Split(words, "isolated")
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([prose(20, seed) for seed in range(100)], trainer)
    return Tokenizer(backend.to_str(), end_id=2, begin_id=1)


def ids_of(documents, tokenizer):
    """The reference: each document encoded whole, by itself."""
    opening = [] if tokenizer.begin_id is None else [tokenizer.begin_id]
    return [id_ for text in documents for id_ in (*opening, *tokenizer.encode(text), tokenizer.end_id)]


def write_jsonl(path, documents, column="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({column: text}) + "\n" for text in documents))
    return path


def write_ids(path, count, first=5, length=9):
    """Rows in which every id is different, so that a token can be told from every other."""
    ids = list(range(first, first + count))
    return write_jsonl(path, [ids[start : start + length] for start in range(0, count, length)], "input_ids")


@cache
def wide_tokenizer(size=5000):
    backend = tokenizers.Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(size)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend.to_str(), end_id=2)


def read_documents(*paths, skips=None, **reading):
    options = ReadOptions(**{"version": DATA_VERSION} | reading)
    files = find_files(paths, options)
    chunks = read_chunks(files, with_column(files, options), None, skips=skips or SkipCounter())
    return [chunk.content for chunk in chunks]


def prepare(*paths, using=None, known=None, **options):
    """The corpus comes back through JSON, as it would from a checkpoint."""
    corpus, tokenizer = prepare_corpus(from_settings(DataOptions, {"data": paths, **options}), using, known)
    assert from_dict(Corpus, json.loads(json.dumps(asdict(corpus)))) == corpus
    return corpus, tokenizer


def stored_ids(corpus):
    return TokenStore(corpus.sources[0].folder).ids()[:].tolist()


def take(corpus, tokenizer, count, block_size=8, batch_size=1, seed=0, cursor=None):
    return list(islice(corpus.batches(tokenizer, block_size, batch_size, seed, cursor), count))


def targets_of(batches):
    flat = np.concatenate([batch.targets.ravel() for batch in batches])
    return flat[flat != IGNORE].tolist()


def held_out(corpus, tokenizer, block_size=8):
    return targets_of([batch for _, batch in corpus.validation(tokenizer, block_size, 3)])
