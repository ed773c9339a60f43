"""Text as ASCII LaTeX source that needs no package."""

import re
import unicodedata

_GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma sigma tau upsilon "
    "varphi chi psi omega epsilon vartheta phi varpi varrho Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_SYMBOL_NAMES = (
    "pm mp times div cdot leq geq neq approx equiv sim propto infty partial nabla sum prod int surd in cap cup neg "
    "leftarrow rightarrow leftrightarrow uparrow downarrow ell hbar perp langle rangle ast"
)
_MATH_COMMANDS = dict(zip("αβγδεζηθικλμνξπρςστυφχψωϵϑϕϖϱΓΔΘΛΞΠΣΥΦΨΩ", _GREEK_NAMES.split(), strict=True))
_MATH_COMMANDS |= zip("±∓×÷·≤≥≠≈≡∼∝∞∂∇∑∏∫√∈∩∪¬←→↔↑↓ℓℏ⊥⟨⟩∗", _SYMBOL_NAMES.split(), strict=True)
_TEXT_NAMES = (
    "textbackslash textasciitilde textasciicircum textless textgreater textbar textasciigrave ss ae AE oe OE o O l L i "
    "textendash textemdash textquoteleft textquoteright textquotedblleft textquotedblright textdegree texteuro pounds "
    "textyen S dag textperthousand textexclamdown textquestiondown"
)
_TEXT_COMMANDS = dict(zip("\\~^<>|`ßæÆœŒøØłŁı–—‘’“”°€£¥§†‰¡¿", _TEXT_NAMES.split(), strict=True))
_REPLACEMENTS = (
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: rf"\ensuremath{{\{name}}}" for character, name in _MATH_COMMANDS.items()}
    | {character: rf"\{name}{{}}" for character, name in _TEXT_COMMANDS.items()}
    | dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο⁄", "ABEZHIKMNOPTXo/", strict=True))  # LaTeX has no commands for these
    | {"−": r"\ensuremath{-}", "′": r"\ensuremath{{}^\prime}"}
)
# The text accent for each combining character, and the math accent, which also fits above a symbol or another accent.
_ACCENTS = {
    "\N{COMBINING GRAVE ACCENT}": ("`", "grave"),
    "\N{COMBINING ACUTE ACCENT}": ("'", "acute"),
    "\N{COMBINING CIRCUMFLEX ACCENT}": ("^", "hat"),
    "\N{COMBINING TILDE}": ("~", "tilde"),
    "\N{COMBINING MACRON}": ("=", "bar"),
    "\N{COMBINING OVERLINE}": ("=", "bar"),
    "\N{COMBINING BREVE}": ("u", "breve"),
    "\N{COMBINING DOT ABOVE}": (".", "dot"),
    "\N{COMBINING DIAERESIS}": ('"', "ddot"),
    "\N{COMBINING RING ABOVE}": ("r", "mathring"),
    "\N{COMBINING CARON}": ("v", "check"),
    "\N{COMBINING DOUBLE ACUTE ACCENT}": ("H", None),
    "\N{COMBINING DOT BELOW}": ("d", None),
    "\N{COMBINING CEDILLA}": ("c", None),
}
_SCRIPT_COMMANDS = {"<super>": "textsuperscript", "<sub>": "textsubscript"}


def _append_character(parts: list[str], character: str) -> None:
    """Append the source for `character` to `parts`, or apply it to the last part if it is an accent."""
    tag = unicodedata.decomposition(character).partition(" ")[0]
    if character in _REPLACEMENTS or character.isascii():
        parts.append(_REPLACEMENTS.get(character, character))
    elif character in _ACCENTS and parts:
        base, (text_accent, math_accent) = parts.pop(), _ACCENTS[character]
        is_text = len(base) == 1 or math_accent is None
        parts.append(rf"\{text_accent}{{{base}}}" if is_text else rf"\ensuremath{{\{math_accent}{{\mbox{{{base}}}}}}}")
    elif tag in _SCRIPT_COMMANDS:
        parts.append(rf"\{_SCRIPT_COMMANDS[tag]}{{{escape_latex(unicodedata.normalize('NFKD', character))}}}")
    elif (decomposed := unicodedata.normalize("NFKD", character)) != character and all(map(_has_command, decomposed)):
        for component in decomposed:
            _append_character(parts, component)
    else:  # XeTeX and LuaTeX, which define \Uchar, take the character from the document's font
        parts.append(rf"\ifdefined\Uchar\symbol{{{ord(character)}}}\else[U+{ord(character):04X}]\fi{{}}")


def _has_command(character: str) -> bool:
    return character.isascii() or character in _REPLACEMENTS or character in _ACCENTS


def escape_latex(text: str) -> str:
    """Return source that typesets `text`. Under pdfLaTeX, a character with no command appears as its code point."""
    parts: list[str] = []
    for character in unicodedata.normalize("NFC", text):
        _append_character(parts, character)
    return re.sub("-(?=-)", "-{}", "".join(parts))  # two hyphens would form a dash
