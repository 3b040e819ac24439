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
SYMBOLS = {
    "contrast.weight": r"$\lambda_1$",
    "prn.source_weight": r"$\lambda_2$",
    "pseudo.threshold": r"$\tau_1$",
    "prn.threshold": r"$\tau_2$",
    "teacher.momentum": r"$\beta$",
    "teacher.gamma": r"$\gamma$",
    "teacher.max_interval": "$M$",
    "tcr.keep": "$C$",
    "tcr.interval": "$I$",
}
# Those of Latin-1 that LaTeX's default fonts lack.
NOT_IN_LATEX_FONTS = "ÐðÞþ«»"
# The file compiles on its own, and also works as \input in a document.
LATEX_BEGIN = r"""\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\raysegdabegin{}\def\raysegdaend{}\else
  \def\raysegdabegin{\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}}
  \def\raysegdaend{\end{document}}\fi
\raysegdabegin
\providecommand\toprule{\hline}\providecommand\midrule{\hline}\providecommand\bottomrule{\hline}"""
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


def latex(tables: Sequence[Table], name: str) -> str:
    """For a paper. Each table's label is tab:NAME-TITLE."""
    lines = [LATEX_BEGIN]
    for table in tables:
        kept = [index for index, title in enumerate(table.rows[0]) if title not in table.working]
        header, *rows = [[row[index] for index in kept] for row in table.rows]
        columns = "".join("r" if _are_numbers(rows, n) else "l" for n in range(len(header)))
        label = re.sub("[^a-z0-9]+", "-", f"{name} {table.title}".lower()).strip("-")
        lines += [
            r"\begin{table}[htbp]\centering",
            rf"\caption{{{_latex_text(f'{table.title}. {table.caption}')}}}\label{{tab:{label}}}",
            rf"\sbox0{{\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", " & ".join(map(_latex_heading, header)) + r" \\", r"\midrule"),
            *(" & ".join(map(_latex_heading, row)) + r" \\" for row in rows),
            *(r"\bottomrule", r"\end{tabular}}", LATEX_FIT, r"\usebox0", r"\end{table}"),
        ]
    return "\n".join([*lines, r"\raysegdaend", ""])


def _are_numbers(rows: list[list[str]], column: int) -> bool:
    return all(re.match(r"[-+]?\d|-?$", row[column]) for row in rows)


def _latex_heading(text: str) -> str:
    return " / ".join(SYMBOLS.get(key) or _latex_text(key) for key in text.split(" / "))


def _latex_text(text: str) -> str:
    """A character that pdfLaTeX would stop at is given by its code point."""

    def spelt(character: str) -> str:
        known = character.isprintable() and ord(character) < 256
        fallback = character if known and character not in NOT_IN_LATEX_FONTS else None
        return LATEX_WORDS.get(character) or fallback or f"(U+{ord(character):04X})"

    return "".join(map(spelt, unicodedata.normalize("NFC", " ".join(text.split()))))
