import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.data.options import ReadOptions
from argonne.data.readers import text
from argonne.data.readers.base import SkipCounter, zstd
from argonne.data.readers.documents import read_chunks, read_records
from argonne.errors import UserError
from tests.data.samples import (
    ids_of,
    own_tokenizer,
    prepare,
    prose,
    read_documents,
    some_documents,
    stored_ids,
    write_jsonl,
)

TEXTS = ["The café opened, at last.", 'She said "hi"; he left.', "Two\nlines – “quoted”"]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def as_csv(rows, separator=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def file_content(suffix, texts=TEXTS):
    rows = [{"id": index, "text": text} for index, text in enumerate(texts)]
    table = [("id", "text"), *enumerate(texts)]
    return {
        "jsonl": "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in rows),
        "json": json.dumps(rows, ensure_ascii=False, indent=1),
        "csv": as_csv(table),
        "tsv": as_csv(table, "\t"),
        "txt": "\n".join(texts),
    }[suffix]


def save(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_table(path, file_format, texts=TEXTS):
    table = pa.table({"id": range(len(texts)), "text": texts})
    if file_format == "parquet":
        pq.write_table(table, path, row_group_size=2)
    else:
        with (pa.ipc.new_stream if file_format == "stream" else pa.ipc.new_file)(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    return path


TABLES = {"stream": "a.arrow", "file": "a.arrow", "parquet": "a.parquet"}
SUFFIXES = ["jsonl", "json", "csv", "tsv", "txt"]


def expected(suffix):
    return ["\n".join(TEXTS)] if suffix == "txt" else TEXTS


@pytest.mark.parametrize("file_format", TABLES)
def test_arrow_and_parquet_give_the_documents(tmp_path, file_format):
    assert read_documents(save_table(tmp_path / TABLES[file_format], file_format)) == TEXTS


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compressed_files_read_whole_and_are_refused_when_cut(tmp_path, suffix, compression):
    content = COMPRESSORS[compression](file_content(suffix).encode())
    path = save(tmp_path / f"a.{suffix}.{compression}".upper(), content)
    assert read_documents(path) == expected(suffix)
    for length in (0, 3, len(content) // 2, len(content) - 1):
        save(path, content[:length])
        with pytest.raises(UserError, match=f"{path.name} is truncated"):
            read_documents(path, skips=SkipCounter(skip_bad_rows=True))


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_joined_compressed_files_are_read_to_the_end(tmp_path, compression):
    content = COMPRESSORS[compression](file_content("jsonl").encode())
    assert read_documents(save(tmp_path / f"a.jsonl.{compression}", 2 * content)) == 2 * TEXTS


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(tmp_path, suffix, encoding, newline):
    path = save(tmp_path / f"a.{suffix}", file_content(suffix).replace("\n", newline).encode(encoding))
    assert read_documents(path) == expected(suffix)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("chunk", [1, 2, 7])
def test_a_chunk_may_end_inside_a_character_or_a_line_end(tmp_path, monkeypatch, encoding, chunk):
    monkeypatch.setattr(text, "BLOCK_BYTES", chunk)
    content = prose(100)
    assert read_documents(save(tmp_path / "a.txt", content.replace("\n", "\r\n").encode(encoding))) == [content]


def test_windows_1252_is_recognised_after_a_long_ascii_start(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 64)
    texts = ["plain"] * 20 + TEXTS
    assert read_documents(save(tmp_path / "a.jsonl", file_content("jsonl", texts).encode("cp1252"))) == texts
    assert capsys.readouterr().err.count("Windows-1252") == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\n{"text": "a"}\n\n  \n{"TEXT": "b", "more": 1}'),
        ("a.jsonl", '\ufeff{"text": "a"}\n\ufeff{"text": "b"}\n'),
        ("a.jsonl", '"a"\n"b"\n'),
        ("a.jsonl", '[{"text": "a"}, {"text": "b"}]'),
        ("a.json", '{"text": "a"}\n{"text": "b"}\n'),
        ("a.json", '{\n"text": "a"\n}\n{\n"text": "b"\n}'),
        ("a.json", '["a", "b"]'),
        ("a.json", '["a", "b",]'),
        ("a.json", '[{"text": "a", "score": NaN}, {"text": "b", "note": "a raw\ttab"}]'),
        ("a.json", '{"version": 1, "data": [{"text": "a"}, {"text": "b"}]}'),
        ("a.json", '{"name": "x", "items": [{"text": "a"}, {"text": "b"}], "count": 22222}'),
        ("a.csv", "text\na\n\nb\n"),
        ("a.csv", '"id";"price, in euro";"text"\n1;2,5;"a"\n2;3;"b"\n'),
        ("a.csv", "kind,text\nquestion,a\nanswer,b\n"),
        ("a.csv", "Details,,Values\nid,score,text\n1,2,a\n3,4,b\n"),
        ("a.csv", 'note,text\r"v\nw\nx\ny\nz",a\rz,b\r'),
        ("a.csv", "ID; Text \n1;a\n;\n2;b\n"),
        ("a.csv", 'id, text\n1, a\n2, "b"\n'),
        ("a.csv", 'note,text\r"x\ny",a\rz,b\r'),
        ("a.csv", "id|text\n1|a\n2|b\n"),
        ("a.csv", "sep=;\nid;text\n1;a\n2;b\n"),
        ("a.csv", "My export, of today\n\nid,n,text\n1,1,a\n2,2,b\n"),
        ("a.csv", "My export,,\n,,\nid,n,body\n1,1,a\n2,2,b\n"),
        ("a.csv", "My export\n\ntext\na\nb\n"),
        ("a.csv", ",text\n0,a\n1,b\n"),
        ("a.csv", "id,text,\n1,a\nid,text,\n2,b,,\n"),
        ("a.tsv", 'note\ttext\n"open\ta\n"x" y\tb\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read_documents(save(tmp_path / name, content)) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Привет, мир и все".encode("cp1251"), "pass --encoding cp1251"),
        ("a.txt", "Zażółć gęślą jaźń, proszę pana, być może się uda".encode("cp1250"), "pass --encoding cp1250"),
        ("a.txt", ("plain\n" * 50 + "Привет, мир и все").encode("koi8-r"), "pass --encoding koi8"),
        ("a.txt", "a whole line".encode("utf-16")[:-1], "truncated"),
        ("a.txt", "é é\né\n".encode() + b"\xff", "line 3: byte 0xff"),
        ("a.txt", '{"text": "a"}\n{"text": "b"}\n', "--format jsonl"),
        ("a.pdf", "%PDF-1.4\n1 0 obj", "a PDF"),
        ("a.txt", "{\\rtf1\\ansi a}", "RTF"),
        ("a.tar.gz", gzip.compress(b"a.txt".ljust(257, b"\0") + b"ustar\0", mtime=0), "a tar archive"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0\x08\0\0\0\x01", "is not text"),
        ("a.csv", "1,It was a dark night.\n2,It rained.\n", "no header"),
        ("a.csv", "1\r\r\n\r\r\n", "no header"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", 'id,text\n1,a\n2,"b and\nmore', "line 3: a quote opens here and never closes"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "truncated"),
        ("a.json", '[{"text": "a"},\n{"text": "b', "line 2: it is truncated"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2: it is not valid JSON"),
        ("a.json", "[" * 100_000, "nested at most 100 deep"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 100_000, "nested at most 100 deep"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "nested at most 100 deep"),
        ("a.jsonl", '{"title": "a", "body": "b"}', "several hold text: 'title', 'body'"),
        ("a.jsonl", '{"n": 1}', "no text column among 'n'"),
        ("a.jsonl", '{"input_ids": [1]}', "Give --tokenizer"),
        ("a.parquet", "<html>Not found", "truncated or damaged"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_ambiguous_or_damaged_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as caught:
        read_documents(save(tmp_path / name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(
            ("a.jsonl", b'{"text": "\xc3\xa9"}\n\n' + line + b'\n{"text": "b"}\n')
            for line in (
                b'{"text": ',
                b"[1]",
                b'{"text": 5}',
                b'{"id": 5}',
                b'{"text": "\\ud800"}',
                b'{"text": "\xff"}',
            )
        ),
        ("a.json", '[{"text": "é"},\n\n5,\n{"text": "b"}]'),
        ("a.json", '[{"text": "é"},\n\n{"text": "\\ud83d x"},\n{"text": "b"}]'),
        ("a.csv", "id,text\n1,é\n2,x,y\n3,b\n4,\n"),
        ("a.csv", 'id,text\n1,é\n2,"x"y\n3,b\n'),
    ],
)
def test_a_broken_row_is_an_error_or_is_counted(tmp_path, name, content):
    path = save(tmp_path / name, content)
    with pytest.raises(UserError, match=f"{name}, line 3: .*--skip-bad-rows"):
        read_documents(path)
    skips = SkipCounter(skip_bad_rows=True)
    assert read_documents(path, skips=skips) == ["é", "b"]
    assert skips.by_reason["broken"] == 1


@pytest.mark.parametrize("file_format", TABLES)
def test_a_table_cut_anywhere_is_refused(tmp_path, file_format):
    path = save_table(tmp_path / TABLES[file_format], file_format)
    content = path.read_bytes()
    for length in range(0, len(content), 8):  # Arrow's messages end on multiples of 8
        save(path, content[:length])
        with pytest.raises(UserError, match="truncated"):
            read_documents(path)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_a_row_past_the_limit_is_refused_and_a_text_file_is_not(tmp_path, monkeypatch, suffix):
    for module in ("readers.base", "readers.csv", "readers.columns", "readers.json", "readers.text"):
        monkeypatch.setattr(f"argonne.data.{module}.MAX_RECORD_BYTES", 1000)
    with pytest.raises(UserError, match="a row may take at most 1 kB"):
        read_documents(save(tmp_path / f"a.{suffix}", file_content(suffix, ["a", "b" * 2000])))
    assert read_documents(save(tmp_path / "a.txt", "b" * 2000)) == ["b" * 2000]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-16-be"])
def test_a_named_encoding_is_used(tmp_path, suffix, encoding):
    path = save(tmp_path / f"a.{suffix}", file_content(suffix, ["Привет", "мир"]).encode(encoding))
    assert "\n".join(read_documents(path, encoding=encoding)) == "Привет\nмир"


@pytest.mark.parametrize("start", ["plain", "café"])
def test_late_windows_1252_that_looks_like_utf_8_or_another_script_is_read(tmp_path, monkeypatch, start):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 200)
    texts = [start] * 50 + ["« À côté… »", "NESCAFÉ®"]
    path = save(tmp_path / "a.csv", file_content("csv", texts).encode("cp1252"))
    assert read_documents(path) == texts
    last = list(read_records(path, SkipCounter(), ReadOptions()))[-1]
    assert list(read_records(path, SkipCounter(), ReadOptions(), offset=last.offset, number=last.number)) == [last]


@pytest.mark.parametrize(
    "late",
    [['"Hello," she said.'], ['"open', "b"], ['"open', "b", 'six feet 2"', "c"], ['"all"', '"Hello," she said.']],
)
@pytest.mark.parametrize(("rows", "version"), [(1, 2), (1, 3), (9000, 3)])
def test_quotes_in_a_tab_joined_file_are_text(tmp_path, late, rows, version):
    texts = ["a plain row of the usual length"] * rows + late
    path = save(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"{index}\t{cell}\n" for index, cell in enumerate(texts)))
    assert read_documents(path, version=version) == texts
    quoted = [*texts, "two\nlines"]
    assert read_documents(save(path, file_content("tsv", quoted)), version=version) == quoted


def test_a_quoted_tsv_stays_quoted_however_many_rows_are_broken(tmp_path):
    path = save(tmp_path / "a.tsv", 'id\ttext\n0\t"say ""a"""\n' + '1\t"b" c\n' * 5)
    with pytest.raises(UserError, match="line 3: its quotes or line ends are not valid CSV"):
        read_documents(path)


def test_an_object_with_the_named_column_is_a_record_and_not_a_wrapper(tmp_path):
    path = save(tmp_path / "a.json", json.dumps({"title": "T", "content": "a", "items": [{"n": 1}, "x"]}))
    assert read_documents(path, text_column="content") == ["a"]
    save(path, json.dumps({"content": "about the rows", "items": [{"content": "b"}]}))
    assert read_documents(path, text_column="content") == ["b"]


def test_a_wrapped_list_may_be_longer_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr("argonne.data.readers.json.MAX_RECORD_BYTES", 4000)
    monkeypatch.setattr(text, "BLOCK_BYTES", 101)
    texts = some_documents(200)
    wrapped = {"version": 123456, "data": [{"text": item} for item in texts], "license": "CC0"}
    assert read_documents(save(tmp_path / "a.json", json.dumps(wrapped))) == texts
    with pytest.raises(UserError, match="unclear which of version, data, license, rows in"):
        read_documents(save(tmp_path / "a.json", json.dumps(wrapped | {"rows": []})))
    with pytest.raises(UserError, match=r"a\.json, line 1: it has no 'text'"):
        read_documents(save(tmp_path / "a.json", json.dumps({"data": [*wrapped["data"], {"id": 1}]})))


def test_the_only_text_column_is_used_and_said(tmp_path, capsys):
    assert read_documents(write_jsonl(tmp_path / "a.jsonl", [None, "a"], "content")) == ["a"]
    assert "'content'" in capsys.readouterr().err


def test_a_named_column_is_found_in_any_case_or_the_others_are_listed(tmp_path):
    path = save(tmp_path / "a.csv", "Title,Body\na,b\n")
    assert read_documents(path, text_column="body") == ["b"]
    with pytest.raises(UserError, match=r"no column 'bdy'.*'Title', 'Body'"):
        read_documents(path, text_column="bdy")


def test_shards_may_differ_in_their_other_columns(tmp_path):
    pq.write_table(pa.table({"text": ["a"], "n": [1]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"url": ["x"], "Text": pa.array(["b"], pa.large_string())}), tmp_path / "1.parquet")
    assert read_documents(tmp_path) == ["a", "b"]


@pytest.mark.parametrize("file_format", [*TABLES, "jsonl", "json", "csv", "jsonl.gz"])
def test_reading_can_start_again_at_any_record(tmp_path, file_format):
    texts = some_documents(7)
    if file_format in TABLES:
        path = save_table(tmp_path / TABLES[file_format], file_format, texts)
    else:
        content = file_content(file_format.removesuffix(".gz"), texts).encode("utf-8-sig")
        path = save(tmp_path / f"a.{file_format}", gzip.compress(content) if file_format.endswith(".gz") else content)
    rows = list(read_records(path, SkipCounter(), ReadOptions()))
    assert [item.values["text"] for item in rows] == texts
    for index, item in enumerate(rows):
        assert (
            list(read_records(path, SkipCounter(), ReadOptions(), offset=item.offset, number=item.number))
            == rows[index:]
        )


@given(st.lists(st.text('ab ,;|\t"\n\\{}[]é', min_size=1).filter(str.strip), min_size=1, max_size=6))
def test_any_text_survives_every_format(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("forms")
    for suffix in ("jsonl", "json", "csv", "tsv"):
        assert read_documents(save(folder / f"a.{suffix}", file_content(suffix, texts))) == texts
    assert read_documents(save(folder / "b.csv", as_csv([["text"], *([item] for item in texts)]))) == texts


def test_a_named_format_overrides_the_suffix(tmp_path):
    lines = file_content("jsonl")
    assert read_documents(save(tmp_path / "a.txt", lines), format="jsonl") == TEXTS
    assert read_documents(save(tmp_path / "a.jsonl", lines), format="text") == [lines]
    assert read_documents(save_table(tmp_path / "part-00000", "parquet"), format="parquet") == TEXTS


def test_a_long_wrapped_list_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("argonne.data.readers.json.MAX_RECORD_BYTES", 100_000)
    path = save(tmp_path / "a.json", json.dumps({"version": 1, "data": [{"text": "word " * 2000}] * 2000}))
    tracemalloc.start()
    count = sum(1 for _ in read_records(path, SkipCounter(), ReadOptions()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 5


def test_zstd_s_longest_window_is_read(tmp_path):
    compressor = zstd.ZstdCompressor()
    content = bytearray(compressor.compress(file_content("jsonl").encode()) + compressor.flush())
    content[5] = (31 - 10) << 3  # the window's descriptor, as `zstd --long=31` writes it for a pipe
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(content)
    assert read_documents(save(tmp_path / "a.jsonl.zst", content)) == TEXTS


def warc(*records):
    """Each record is a gzip member of its own, as in Common Crawl."""
    layout = b"WARC/1.0\r\nWARC-Type: %b\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n"
    return b"".join(gzip.compress(layout % (kind.encode(), len(body), body)) for kind, body in records)


def test_a_crawl_s_extracts_are_its_pages_and_its_archives_are_refused(tmp_path):
    pages = [*TEXTS, "A page that quotes\nWARC/1.0\n\nand goes on\n"]
    content = warc(("warcinfo", b"isPartOf: a crawl"), *(("conversion", page.encode()) for page in pages))
    path = save(tmp_path / "a.warc.wet.gz", content)
    save(tmp_path / "README.md", "A crawl")
    assert read_documents(tmp_path) == pages
    reading = ReadOptions(version=3)
    for index, chunk in enumerate(read_chunks([path], reading, None)):
        assert [later.content for later in read_chunks([path], reading, None, chunk.start)] == pages[index:]
    with pytest.raises(UserError, match=r"truncated .*inside record 5"):
        read_documents(save(tmp_path / "cut.wet", gzip.decompress(content)[:-9]))
    with pytest.raises(UserError, match=r"a\.warc\.gz is a web archive \(WARC\) of response records"):
        read_documents(save(tmp_path / "a.warc.gz", warc(("response", b"HTTP/1.1 200 OK\r\n\r\n\x89PNG\0\0\0"))))


def test_an_extract_with_a_bom_or_crlf_gives_its_pages_unless_an_editor_changed_their_lengths(tmp_path):
    content = gzip.decompress(warc(("conversion", b"one\r\ntwo"), ("conversion", b"three\nfour")))
    assert read_documents(save(tmp_path / "a.wet", b"\xef\xbb\xbf" + content)) == ["one\ntwo", "three\nfour"]
    with pytest.raises(UserError, match="record 2 differs from its Content-Length"):
        read_documents(save(tmp_path / "a.wet", content.replace(b"three\n", b"three\r\n")))


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("layout", ["{0}\n<|endoftext|>\n", "<|endoftext|>\r\n{0}\r\n", "{0}\n</s> \n</s>\n"])
def test_an_end_token_on_a_line_of_its_own_ends_a_document(tmp_path, layout):
    stories = [f"Story {number} quotes <|endoftext|>\n<|endoftext|> twice." for number in range(200)]
    path = save(tmp_path / "a.txt", "".join(map(layout.format, stories)).strip())
    corpus, tokenizer = prepare(path, using=own_tokenizer())
    assert stored_ids(corpus) == ids_of(stories, tokenizer)
    assert len("".join(read_documents(path, version=2))) > len("".join(stories))


@pytest.mark.usefixtures("cache")
def test_the_tokenizer_s_own_end_token_or_a_separator_ends_a_document(tmp_path):
    tokenizer = replace(own_tokenizer(), end_id=4)
    path = save(tmp_path / "a.txt", "a\r\n<mask>\r\nb\r\n\r\nc\r\n\r\n\r\n")
    assert stored_ids(prepare(path, using=tokenizer)[0]) == ids_of(["a", "b\n\nc\n\n\n"], tokenizer)
    assert stored_ids(prepare(path, using=tokenizer, separator="\\n\\n")[0]) == ids_of(["a\n<mask>\nb", "c"], tokenizer)


@pytest.mark.parametrize("separator", [None, "¶\n"])
@pytest.mark.parametrize(("block", "encoding"), [(7, "utf-8"), (1000, "utf-16"), (1 << 18, "utf-8-sig")])
def test_reading_can_start_again_at_any_chunk_of_separated_text(tmp_path, monkeypatch, separator, block, encoding):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    texts = [*some_documents(3), prose(4000), "last"]
    content = (separator or "\n<|endoftext|>\n").join(texts).replace("\n", "\r\n")
    path = save(tmp_path / "a.txt", content.encode(encoding))
    reading = ReadOptions(version=3, separator=separator)
    chunks = list(read_chunks([path], reading, None))
    assert [chunk.start.document for chunk in chunks] == [0, 1, 2, 3, 3, 4]
    assert "".join(chunk.content[-chunk.size :] + "\0" * chunk.last for chunk in chunks).split("\0") == [*texts, ""]
    for index, chunk in enumerate(chunks):
        assert list(read_chunks([path], reading, None, chunk.start)) == chunks[index:]
