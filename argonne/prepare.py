"""Tokenize text into a store, so that GPU hours go on training alone."""

import json
from dataclasses import dataclass

from tyro.conf import FlagCreatePairsOff

from argonne.cli import parse, run
from argonne.console import printable
from argonne.data.options import DataOptions
from argonne.records import Given
from argonne.settings.flags import given, group, with_config
from argonne.settings.options import PresetName, TrainOptions
from argonne.settings.presets import under_preset


@dataclass(frozen=True)
class PrepareOptions:
    """Tokenize text into a store, which `train` then uses as it is."""

    text: DataOptions
    preset: Given[PresetName] = None
    """Use this preset's vocabulary size."""
    config: Given[str] = None
    """A YAML file for `train`. Its data settings are used."""
    json: FlagCreatePairsOff[bool] = False
    """Print the counts and the ids' SHA-256 as JSON."""


def main(argv: list[str] | None = None) -> int:
    options = parse(PrepareOptions, argv, "prepare")
    from argonne.data.corpus import prepare_corpus, summarize

    flags = under_preset(with_config(TrainOptions, given(options)))
    summary = summarize(prepare_corpus(group(DataOptions, flags))[0])
    print(json.dumps(summary.as_json()) if options.json else printable(summary.text()))
    return 0


if __name__ == "__main__":
    run(main)
