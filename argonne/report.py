"""`argonne report`: one or more runs as an HTML page, and their ranking."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from argonne.cli import parse, run
from argonne.console import log, printable, warn
from argonne.errors import UserError
from argonne.files import write_text
from argonne.ownership import is_report
from argonne.reporting.compare import ranking_json, ranking_text
from argonne.reporting.page import render_page
from argonne.reporting.runs import read_runs
from argonne.reporting.sweep import Sweep


@dataclass(frozen=True)
class Flags:
    """Write one HTML file, which needs no network, about runs that are finished or still going."""

    runs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="RUN_DIR...")]
    """The folders that were train's or finetune's --out. Several are ranked, with their seeds grouped."""
    out: Path = Path("report.html")
    """The file to write."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print each run's results, costs and settings as a JSON list, best first."""


def main(argv: list[str] | None = None) -> int:
    flags = parse(Flags, argv, "report")
    out = flags.out.expanduser()
    if not flags.runs:
        raise UserError("name at least one run's folder, as in: argonne report pretrained")
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out takes the name of an HTML file, such as report.html, but got {out}")
    if out.exists() and out.stat().st_size and not is_report(out):
        raise UserError(f"{out} is not a report that Argonne wrote, and it would be lost. Choose another --out.")
    runs = read_runs([folder.expanduser() for folder in flags.runs])
    for one in runs:
        for problem in one.problems:
            warn(f"{one.folder}/{problem}")
    sweep = Sweep(runs)
    if sweep.warning:
        warn(sweep.warning)
    page = render_page(sweep)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, page)
    except OSError as error:
        raise UserError(f"can't write {out}: {error.strerror}. Choose another place with --out.") from error
    if flags.json:
        log(f"wrote {out}")
        print(ranking_json(sweep))
        return 0
    if len(runs) > 1:
        print(ranking_text(sweep), end="\n\n")
    print(printable(str(out)))
    return 0


if __name__ == "__main__":
    run(main)
