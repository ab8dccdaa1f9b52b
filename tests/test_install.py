"""A wheel and a git URL, each in a new environment outside the checkout, with the core dependencies alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import TINY, as_arguments

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow

NOTEBOOK = f"""
import dataclasses, importlib.util, torch, argonne
assert "site-packages" in argonne.__file__ and not importlib.util.find_spec("transformers")
model, tokenizer, metrics = argonne.fit(data=["story.txt"], out="fitted", **{TINY})
assert model.generate(torch.tensor([tokenizer.encode("the")]), max_new_tokens=3).shape[1] > 3 and metrics
model.save_pretrained("saved")
loaded = argonne.ArgonneModel.from_pretrained("saved")
assert loaded.config == dataclasses.replace(model.config, embedding_norm=False)  # an export folds it into the table
ids = torch.tensor([tokenizer.encode("the heron")])
torch.testing.assert_close(loaded(ids)[0], model(ids)[0], atol=1e-4, rtol=0)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_argonne_trains_and_generates(story, tmp_path, source):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*words):
        result = subprocess.run(list(map(str, words)), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run(sys.executable, "-m", "venv", "env")
    programs, package = tmp_path / "env" / "bin", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone")
        run(programs / "pip", "wheel", "--no-deps", "./clone")
        (package,) = tmp_path.glob("argonne-*.whl")
    run(programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", package)
    assert list(tmp_path.glob("env/lib/*/site-packages/argonne/py.typed"))

    (tmp_path / "story.txt").write_text(story.read_text())
    (tmp_path / "chat.jsonl").write_text((ROOT / "examples" / "data" / "chat.jsonl").read_text())
    run(programs / "argonne", "train", "--data", "story.txt", "--pp", 2, *as_arguments(TINY))
    assert run(programs / "argonne", "generate", "pretrained", "--prompt", "a heron").startswith("a heron")
    run(
        programs / "argonne",
        "finetune",
        "--model",
        "pretrained",
        "--data",
        "chat.jsonl",
        "--steps",
        1,
        "--block-size",
        256,
    )
    run(programs / "argonne", "report", "pretrained")
    run(programs / "python", "-c", NOTEBOOK)
