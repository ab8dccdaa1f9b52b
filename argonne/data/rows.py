"""Rows from a file of any form."""

from collections.abc import Collection, Iterator

from argonne.data.forms.csv_rows import read_csv
from argonne.data.forms.json_rows import read_json
from argonne.data.forms.opening import File, form_of
from argonne.data.forms.row import Row
from argonne.data.forms.text import open_text
from argonne.data.ledger import Ledger
from argonne.errors import UserError


def read_rows(
    file: File, ledger: Ledger | None = None, columns: Collection[str] | None = None, offset: int = 0, number: int = 1
) -> Iterator[Row]:
    """Every row in order, or those from the one with this `offset` and `number`.

    A broken row is an error unless the ledger skips and counts it. `columns` names what the caller wants, in any
    case: other columns may then be left out.
    """
    form, wanted = form_of(file), {name.strip().lower() for name in columns or ()}
    if form == "text":
        raise UserError(f"{file} is plain text, which has no columns. Use JSON Lines, JSON, CSV, Parquet or Arrow.")
    if form in ("arrow", "parquet"):
        from argonne.data.forms.arrow_rows import read_arrow  # pyarrow is slow to import

        yield from read_arrow(file, wanted, offset)
        return
    with open_text(file, ledger or Ledger()) as source:
        if form in ("csv", "tsv"):
            yield from read_csv(source, wanted, offset, number)
        else:
            yield from read_json(source, offset, number)
