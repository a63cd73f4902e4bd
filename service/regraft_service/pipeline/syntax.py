"""GTT's pipeline syntax, parsed strictly: `name(key=value, other="1,2") next_name`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from lark import Lark, Token, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from regraft.errors import Reason, RegraftError

_PARSER = Lark(
    r"""
    start: call*
    call: NAME [OPEN [argument (COMMA argument)* COMMA?] CLOSE]
    argument: NAME "=" (QUOTED | BRACKETED | BARE)

    NAME: /[A-Za-z_][A-Za-z0-9_]*/
    OPEN: "("
    CLOSE: ")"
    COMMA: ","
    QUOTED: /"(?:[^"\\]|\\[\s\S])*"/ | /'[^']*'/
    BRACKETED.2: /\[[^()"'=]*\](?=\s*[,)])/
    BARE: /[^\s,()"'=#\u2018\u2019\u201c\u201d]+/
    %ignore /(?:[\s\ufeff\u200b]|\\\r?\n|#[^\n]*)+/
    """,
    parser="lalr",
    maybe_placeholders=False,
)
_EXPECTED = {
    "CLOSE": "')'",
    "COMMA": "','",
    "EQUAL": "'='",
    "NAME": "a name",
    "BARE": "a value",
}


@dataclass(frozen=True)
class Word:
    """A name or value, with where it stands in the pipeline."""

    text: str
    place: str


@dataclass(frozen=True)
class Call:
    name: Word
    arguments: list[tuple[Word, Word]]
    text: str
    """The call as it was written, on one line."""


def pipeline_error(place: str, message: str) -> RegraftError:
    return RegraftError(Reason.BAD_PIPELINE, f"pipeline, {place}: {message}")


def parse(text: str) -> list[Call]:
    def place(line: int | None, column: int | None) -> str:
        return f"line {line}, column {column}" if "\n" in text.strip() else f"column {column}"

    def word(token: Token) -> Word:
        value = str(token)
        if token.type == "QUOTED":
            value = re.sub(r'\\(["\\])', r"\1", value[1:-1]) if value[0] == '"' else value[1:-1]
        return Word(value, place(token.line, token.column))

    try:
        tree = _PARSER.parse(text)
    except UnexpectedInput as error:
        line, column = error.line, error.column
        if isinstance(error, UnexpectedToken) and error.token.type == "$END":
            line, column = error.token.end_line or 1, error.token.end_column or 1
        raise pipeline_error(place(line, column), _explain(error, text)) from None
    calls = []
    for call in tree.children:
        assert not isinstance(call, Token)
        first, last = call.children[0], call.children[-1]
        pairs = [child.children for child in call.children if not isinstance(child, Token)]
        assert isinstance(first, Token) and isinstance(last, Token)
        written = " ".join(text[first.start_pos : last.end_pos].split())
        calls.append(Call(word(first), [(word(k), word(v)) for k, v in pairs], written))  # type: ignore[arg-type]
    return calls


def _explain(error: UnexpectedInput, text: str) -> str:
    if isinstance(error, UnexpectedCharacters):
        found, expected = error.char, error.allowed or set()
    else:
        assert isinstance(error, UnexpectedToken)
        found = "" if error.token.type == "$END" else str(error.token)
        expected = error.accepts or error.expected
    if not found:
        return "it ends inside a bracket. Close it with ')'."
    if found in "\u2018\u2019\u201c\u201d":
        return f'{found} is a typographic quote. Write a plain " instead.'
    if found in "\"'":
        return f"this {found} is never closed."
    if found[0] in ",;" and ("$END" in expected or "OPEN" in expected):
        return f"transforms are separated by spaces, not by '{found[0]}'."
    wanted = " or ".join(words for key, words in _EXPECTED.items() if key in expected)
    before = text[: error.pos_in_stream or 0]
    quote = (
        ' Put a value with commas in quotes: key="1,2".'
        if re.search(r"=[^=()]*,\s*\w*$", before)
        else ""
    )
    return f"expected {wanted or 'a name'}, but found '{found[:40]}'.{quote}"
