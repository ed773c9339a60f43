"""One table, rendered as text, HTML or LaTeX. Every cell but a `FormattedNumber` is text, and is escaped."""

import html
import re
import sys
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from mlejax.report.latex import escape_latex
from mlejax.report.number_format import FormattedNumber

type Row = Sequence[str]

MIN_TEXT_WIDTH = 88  # in characters; captions and notes wrap at this, or at the width of a wider table
LATEX_NOTE_WIDTH = 72  # in characters; a line of \footnotesize text that fits the default text width


def _replace_control_characters(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]", " ", text)


def _make_printable(text: str) -> str:
    """Return `text` on one line, with escapes for the characters that the console cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return _replace_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)


def _measure_width(text: str) -> int:
    """Return the number of console columns that `text` takes: none for an accent, and two for an ideograph."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _align_column(column: Row, is_left_aligned: bool) -> list[str]:
    """Return cells of equal width, with the numbers aligned on their decimal points."""
    suffix_lengths = {cell: len(cell.lstrip("(<-,0123456789")) for cell in column if isinstance(cell, FormattedNumber)}
    max_length = max(suffix_lengths.values(), default=0)
    cells = [
        cell + " " * (max_length - suffix_lengths[cell]) if isinstance(cell, FormattedNumber) else _make_printable(cell)
        for cell in column
    ]
    widths = list(map(_measure_width, cells))
    column_width = max(widths)
    pairs = zip(cells, (" " * (column_width - width) for width in widths), strict=True)
    return [cell + padding if is_left_aligned else padding + cell for cell, padding in pairs]


def _wrap_paragraphs(paragraphs: Sequence[str], width: int) -> list[str]:
    return [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, width, break_on_hyphens=False)]


def _format_html_row(row: Row, tag: str, style: str) -> str:
    alignments = ["left"] + ["right"] * (len(row) - 1)
    cells = [
        f'<{tag} style="text-align:{alignment};padding:0.2em 0.6em;{style}">{html.escape(cell)}</{tag}>'
        for alignment, cell in zip(alignments, row, strict=True)
    ]
    return f"<tr>{''.join(cells)}</tr>"


def _format_html_paragraph(lines: Sequence[str], style: str) -> str:
    return f'<p style="max-width:60em;{style}">{"<br>".join(map(html.escape, lines))}</p>'


def _format_latex_cell(cell: str) -> str:
    if isinstance(cell, FormattedNumber):
        number = re.sub(r"e([-+]\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", cell.replace(",", "{,}"))
        return "$" + re.sub(r"(\*+)", r"{}^{\1}", number) + "$"
    text = escape_latex(_replace_control_characters(cell))
    return "{}" + text if text.lstrip().startswith(("[", "*")) else text  # the preceding \\ would parse these


@dataclass(frozen=True, repr=False)
class Table:
    """A report. It prints as text, shows as HTML in a notebook, and has `to_latex()`."""

    head: Row
    sections: Sequence[Sequence[Row]]  # with a rule between them
    captions: Sequence[str] = ()
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        columns = zip(self.head, *(row for section in self.sections for row in section), strict=True)
        aligned_columns = (_align_column(column, is_left_aligned=index == 0) for index, column in enumerate(columns))
        rows = ["  ".join(cells) for cells in zip(*aligned_columns, strict=True)]
        rule, remaining_rows = "-" * _measure_width(rows[0]), iter(rows)
        captions, notes = (
            _wrap_paragraphs(list(map(_make_printable, paragraphs)), max(len(rule), MIN_TEXT_WIDTH))
            for paragraphs in (self.captions, self.notes)
        )
        lines = [*captions, rule]
        for section in [[self.head], *self.sections]:
            lines += [*(next(remaining_rows).rstrip() for _ in section), rule]
        return "\n".join(lines + notes)

    def _repr_html_(self) -> str:
        body = [
            _format_html_row(row, "td", "" if index else "border-top:1px solid")
            for section in self.sections
            for index, row in enumerate(section)
        ]
        # These classes stop MathJax from parsing the dollar signs in a name.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{_format_html_paragraph(self.captions, "")}'
            '<table style="border-collapse:collapse;font-variant-numeric:tabular-nums">'
            f"<thead>{_format_html_row(self.head, 'th', '')}</thead><tbody>{''.join(body)}</tbody></table>"
            f"{_format_html_paragraph(self.notes, 'font-size:90%')}</div>"
        )

    def to_latex(self) -> str:
        """Return a LaTeX `tabular`, as ASCII source that needs no package."""
        captions, notes = (
            [
                rf"\multicolumn{{{len(self.head)}}}{{l}}{{\footnotesize {_format_latex_cell(line)}}} \\"
                for line in _wrap_paragraphs(paragraphs, LATEX_NOTE_WIDTH)
            ]
            for paragraphs in (self.captions, self.notes)
        )
        lines = [rf"\begin{{tabular}}{{l{'r' * (len(self.head) - 1)}}}", *captions, r"\hline"]
        for section in [[self.head], *self.sections]:
            lines += [*(" & ".join(map(_format_latex_cell, row)) + r" \\" for row in section), r"\hline"]
        return "\n".join([*lines, *notes, r"\end{tabular}"])
