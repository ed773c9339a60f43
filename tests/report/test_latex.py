"""Text as LaTeX source."""

import pytest

from mlejax.report.latex import escape_latex


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("μ", r"\ensuremath{\mu}"),
        ("\N{MICRO SIGN}g", r"\ensuremath{\mu}g"),
        ("ΑΩ", r"A\ensuremath{\Omega}"),
        ("σ²", r"\ensuremath{\sigma}\textsuperscript{2}"),
        ("x₁", r"x\textsubscript{1}"),
        ("größe", r"gr\"{o}\ss{}e"),
        ("n\N{COMBINING TILDE}", r"\~{n}"),
        ("β\N{COMBINING CIRCUMFLEX ACCENT}", r"\ensuremath{\hat{\mbox{\ensuremath{\beta}}}}"),
        ("\N{FULLWIDTH PERCENT SIGN}", r"\%"),
        ("中", r"\ifdefined\Uchar\symbol{20013}\else[U+4E2D]\fi{}"),
        ("a--b", "a-{}-b"),
    ],
)
def test_character_has_its_standard_command(text, expected):
    assert escape_latex(text) == expected


def test_any_text_gives_ascii_with_balanced_braces():
    for code_point in range(0x20, 0x10000, 3):
        source = escape_latex(f"a{chr(code_point)}").replace(r"\{", "").replace(r"\}", "")
        assert source.isascii() and source.count("{") == source.count("}"), code_point
