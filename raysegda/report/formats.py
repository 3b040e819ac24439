"""Tables as Markdown and LaTeX, in which the user's text stays text."""

import re
import unicodedata
from collections.abc import Sequence

from raysegda.report.tables import Table

LATEX_WORDS = {
    "\\": r"\textbackslash{}",
    "~": r"$\sim$",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    "τ": r"$\tau$",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
} | {character: f"\\{character}" for character in "&%$#_{}"}
# Those of Latin-1 that LaTeX's default fonts lack.
NOT_IN_LATEX_FONTS = "ÐðÞþ«»"
# The file compiles on its own, and also works as \input in a document.
LATEX_BEGIN = r"""\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\raysegdabegin{}\def\raysegdaend{}\else
  \def\raysegdabegin{\documentclass{article}\usepackage{graphicx}\begin{document}}
  \def\raysegdaend{\end{document}}\fi
\raysegdabegin"""
# With graphicx, a table that is too wide is scaled to the line.
LATEX_FIT = (
    r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\box0}}\fi\fi"
)


def markdown(tables: Sequence[Table]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))

    blocks = []
    for table in tables:
        header, *rows = [[escaped(cell) for cell in row] for row in table.rows]
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        blocks += [f"## {table.title}", "\n".join(lines), escaped(table.caption)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(tables: Sequence[Table]) -> str:
    lines = [LATEX_BEGIN]
    for table in tables:
        header, *rows = [" & ".join(map(_latex_text, row)) + r" \\" for row in table.rows]
        lines.append(rf"\par\sbox0{{\begin{{tabular}}{{{'l' * len(table.rows[0])}}}")
        lines += [r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}}", LATEX_FIT]
        caption = _latex_text(f"{table.title}. {table.caption}")
        lines.append(rf"\noindent\box0\par\noindent{{\footnotesize {caption}\par}}\bigskip")
    return "\n".join([*lines, r"\raysegdaend", ""])


def _latex_text(text: str) -> str:
    """A character that pdfLaTeX would stop at is given by its code point."""

    def spelt(character: str) -> str:
        known = character.isprintable() and ord(character) < 256
        fallback = character if known and character not in NOT_IN_LATEX_FONTS else None
        return LATEX_WORDS.get(character) or fallback or f"(U+{ord(character):04X})"

    return "".join(map(spelt, unicodedata.normalize("NFC", " ".join(text.split()))))
