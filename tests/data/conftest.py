import pytest

from argonne.data import stream
from argonne.data.readers import documents, text
from argonne.data.store import tokenize
from argonne.data.tokenizer import train


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARGONNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def small_pieces(monkeypatch, cache):
    """A few kilobytes then cross as many blocks, chunks, batches and windows as gigabytes would."""
    for module in (documents, train):
        monkeypatch.setattr(module, "CHUNK_CHARS", 150)
    monkeypatch.setattr(documents, "_SEARCH_CHARS", 40)
    monkeypatch.setattr(text, "BLOCK_BYTES", 101)
    monkeypatch.setattr(tokenize, "BATCH_CHARS", 500)
    monkeypatch.setattr(stream, "WINDOW_CHARS", 900)
