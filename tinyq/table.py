"""Reports print as aligned text in a terminal, and as HTML tables in a notebook."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    footer: str = ""

    def __str__(self) -> str:
        cells = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*lines, self.footer]).rstrip()


class Tabular:
    """The base of anything that displays as a table."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        from html import escape  # only notebooks pay for this import

        def line(tag: str, row: Sequence[object]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(str(c))}</{tag}>" for c in row) + "</tr>"

        header, rows, footer = self._table()
        body = line("th", header) + "".join(line("td", row) for row in rows)
        notes = "".join(f"<p>{escape(note)}</p>" for note in footer.splitlines())
        return f"<table>{body}</table>{notes}"
