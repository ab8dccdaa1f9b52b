import os

from argonne.data.store import cache


def test_a_file_is_hashed_again_only_when_it_has_changed(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a.txt")
    path, hashed, hash_whole = tmp_path / "a.txt", [], cache._hash_whole
    os.utime(path, (1e9, 1e9))
    monkeypatch.setattr(cache, "_hash_whole", lambda file: hashed.append(file) or hash_whole(file))
    first = cache.fingerprint_files([path], tmp_path)
    assert cache.fingerprint_files([path], tmp_path) == first
    assert hashed == [path]
    path.write_text("b.txt")
    assert cache.fingerprint_files([path], tmp_path) != first


def test_large_streamed_data_is_recognised_by_size_and_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "HASH_WHOLE_BYTES", 0)
    body = b"a" * 500_000
    for name, content in {"a": body, "same": body, "longer": body + b"a", "edited": body[:-1] + b"b"}.items():
        (tmp_path / name).write_bytes(content)
    prints = [cache.fingerprint_quickly([tmp_path / name], tmp_path) for name in ("a", "same", "longer", "edited")]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3
