"""A formula's tokens, and its code rewritten so that Python reads the operators as R does."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""[rbfRBF]{0,2}(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*') | `[^`]*`
    | (?:base|stats|splines|survival|rms)::[\w.]+ | [\d.]+[eE][-+]\d+ | [\w.]+
    | %(?:in|/|)% | \*\* | // | && | \|\| | << | >> | [<>=!]= | \S""",
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_MAX_DEPTH = 50
COMPARISONS = frozenset(["<", "<=", ">", ">=", "==", "!="])
LOGIC = frozenset(["&", "&&", "|", "||", "!"])
# R binds these more tightly than * and /, and the first more tightly than the others.
_TIGHT = (
    {":": "`:`({}, {})"},
    {"%in%": "`%in%`({}, {})", "%%": "(({}) % ({}))", "%/%": "(({}) // ({}))"},
)
_BINARY = COMPARISONS.union(*_TIGHT, ["+", "-", "*", "/", "//", "%", "@", "<<", ">>"])
_SEPARATORS = frozenset([",", "=", "lambda", "if", "else", "for", "in", "is", "and", "or", "not"])


@dataclass(frozen=True)
class Token:
    """A word or symbol, or an opening bracket with what is ``inside`` it, and where it stands."""

    text: str
    start: int
    end: int
    inside: tuple[Token, ...] | None = None


def tokenize(text: str) -> tuple[Token, ...]:
    """Split a formula into tokens, and nest those in brackets."""
    levels: list[list[Token]] = [[]]
    for found in _TOKEN.finditer(text):
        word = re.sub(r"^\w+::", "", found[0])
        if word in _CLOSERS.values():
            inside = levels.pop()
            if not levels or _CLOSERS[levels[-1][-1].text] != word:
                raise SyntaxError(f"a {word} closes nothing.")
            opener = levels[-1].pop()
            levels[-1].append(Token(opener.text, opener.start, found.end(), tuple(inside)))
            continue
        if word in "`'\"":
            raise SyntaxError(f"a {word} is not closed.")
        levels[-1].append(Token(word, found.start(), found.end()))
        if word in _CLOSERS:
            levels.append([])
            if len(levels) > _MAX_DEPTH:
                raise SyntaxError(f"its brackets pass the limit of {_MAX_DEPTH} levels.")
    if len(levels) > 1:
        raise SyntaxError(f"a {levels[-2][-1].text} is not closed.")
    return tuple(levels[0])


def needs_quoting(name: object) -> bool:
    """Say whether R takes a column's name as it stands, and Python does not."""
    return isinstance(name, str) and ("." in name or keyword.iskeyword(name))


def to_python(tokens: tuple[Token, ...], quoted: Collection[str], bracket: str = "(") -> str:
    """Rewrite code in Python, with backticks around R's own names and the ``quoted`` columns."""
    parts: list[str] = []
    run: list[str] = []
    in_lambda = False
    for token, following in zip(tokens, [*(t.text for t in tokens[1:]), ""], strict=False):
        word = _word(token, following, quoted)
        if word in _SEPARATORS or (word == ":" and (in_lambda or bracket != "(")):
            parts += [_with_precedence(run), word]
            run, in_lambda = [], word == "lambda" or (in_lambda and word != ":")
        else:
            run.append(word)
    return " ".join([*parts, _with_precedence(run)]).strip()


def _word(token: Token, following: str, quoted: Collection[str]) -> str:
    word = token.text
    if token.inside is not None:
        return word + to_python(token.inside, quoted, word) + _CLOSERS[word]
    if following == "=":
        return word.replace(".", "_") + "_" * keyword.iskeyword(word)
    if re.fullmatch(r"(as|is)\.\w+", word) and following == "(":
        return f"`{word}`"
    pieces = word.split(".")
    # The longest start that is a column; what is called is a method of it.
    for count in range(len(pieces) - (following == "("), 0, -1):
        if (name := ".".join(pieces[:count])) in quoted:
            return ".".join([f"`{name}`", *pieces[count:]])
    return "**" if word == "^" else re.sub(r"^(\d+)L$", r"\1", word)


def _with_precedence(words: list[str]) -> str:
    """Bracket a run of operands and operators: ``|`` binds last, then ``&``, ``!``, comparisons."""
    for symbol in "|&":
        places = [place for place, word in enumerate(words) if word in (symbol, 2 * symbol)]
        if places:
            edges = zip([-1, *places], [*places, len(words)], strict=True)
            return f"({symbol.join(_operand(words[left + 1 : right]) for left, right in edges)})"
    if "!" in words:
        place = words.index("!")
        words = [*words[:place], f"(~{_operand(words[place + 1 :])})"]
    for templates in _TIGHT:
        while place := next((i for i, word in enumerate(words) if word in templates), 0):
            binary = [
                i
                for i in range(1, len(words))
                if words[i] in _BINARY and words[i - 1] not in (*_BINARY, "**")
            ]
            start = max([i + 1 for i in binary if i < place], default=0)
            stop = min([i for i in binary if i > place], default=len(words))
            operands = _operand(words[start:place]), _operand(words[place + 1 : stop])
            words = [*words[:start], templates[words[place]].format(*operands), *words[stop:]]
    return " ".join(words)


def _operand(words: list[str]) -> str:
    if not words:
        raise SyntaxError("an operator has nothing on one side of it.")
    return f"({_with_precedence(words)})"
