"""Running `prepare --store` as a command, and what any number of jobs on any executor must give."""

import json
import subprocess
import sys
from pathlib import Path

from argonne.data.tokenizer.files import save_tokenizer
from tests.data.samples import ids_of, own_tokenizer, prepare, some_documents, stored_ids, take, targets_of, write_jsonl

ROOT = Path(__file__).parents[3]


def command(store, *flags):
    words = "--data", "texts", "--tokenizer", "tokenizer", "--store", store, "--json", *flags
    return [sys.executable, "-m", "argonne.prepare", *map(str, words)]


def write_inputs(home):
    """Five files, the last of which repeats the first. Returns their documents."""
    save_tokenizer(own_tokenizer(), home / "tokenizer")
    files = [some_documents(20 + 30 * (index % 4), index % 4) for index in range(5)]
    for index, texts in enumerate(files):
        write_jsonl(home / f"texts/{index}.jsonl", texts)
    return [text for texts in files for text in texts]


def run(home, environment, store, *flags):
    variables = environment | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command(store, *flags), cwd=home, env=variables, capture_output=True, text=True, timeout=900)


def check_executor(home, environment, *flags):
    """One job and three give the batches that `train` gets from the files, and a job's error is the command's."""

    def batches_of(corpus):
        return targets_of([batch for batch, _ in take(corpus, own_tokenizer(), 30, 16, 4)])

    texts = write_inputs(home)
    expected, _ = prepare(home / "texts", using=own_tokenizer())
    for jobs in (1, 3):
        store = f"{jobs} job's $store; 100%"
        done = run(home, environment, store, "--jobs", jobs, *flags)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["duplicates"] == len(texts) - len(set(texts))
        corpus, _ = prepare(home / store)
        assert stored_ids(corpus) == ids_of(texts, own_tokenizer())
        assert (corpus.fingerprint, batches_of(corpus)) == (expected.fingerprint, batches_of(expected))

    for index in (5, 6):
        write_jsonl(home / f"texts/{index}.jsonl", some_documents(10_000, index))
    with (home / "texts/6.jsonl").open("a") as file:
        file.write("{broken\n")
    done = run(home, environment, store, "--jobs", 2, *flags)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "2 of 7 shards" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: texts/6.jsonl, line 10001: ")
