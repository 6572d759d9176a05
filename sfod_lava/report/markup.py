"""Format report tables as Markdown and LaTeX. Every cell is escaped, so that users' text is never markup."""

import re
from collections.abc import Callable, Iterable

from sfod_lava.report.table import TEXT, ReportTable

LATEX_HEADER = "% Requires \\usepackage{booktabs,adjustbox}\n"
# Inline syntax, HTML, entities, maths, and the characters that start a link, a mention or an emoji.
MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&$#!@:]|(?<=www)\.", re.IGNORECASE)
LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # after `\\`, these would start its argument
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "\N{MICRO SIGN}": r"\textmu{}",
    }
)


def format_markdown(table: ReportTable) -> str:
    """Return `table` as a heading, a pipe table and its note."""
    header, *rows = _format_rows(table, _escape_markdown, " | ")
    alignments = " | ".join(":--" if unit == TEXT else "--:" for unit in table.columns.values())
    lines = "".join(f"| {line} |\n" for line in (header, alignments, *rows))
    return f"### {_escape_markdown(table.title)}\n\n{lines}\n{_escape_markdown(table.note)}\n"


def format_latex(table: ReportTable) -> str:
    """Return `table` as a captioned `table*` environment that shrinks to the text's width."""
    header, *rows = (rf"{line} \\" for line in _format_rows(table, _escape_latex, " & "))
    alignments = "".join("l" if unit == TEXT else "r" for unit in table.columns.values())
    lines = [
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_escape_latex(f'{table.title}. {table.note}')}}}",
        r"\begin{adjustbox}{max width=\textwidth}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _format_rows(table: ReportTable, escape: Callable[[str], str], separator: str) -> list[str]:
    """Return one line for the header and for each row."""
    rows: list[Iterable[str]] = [table.columns, *map(table.format_row, table.rows)]
    return [separator.join(map(escape, row)) for row in rows]


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", _replace_unprintable(text))


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _replace_unprintable(text).translate(LATEX_ESCAPES))  # "--" is a ligature
