"""A formula's text as a response and terms. formulaic expands the terms' operators."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import mul
from typing import Any

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.algos.sanitize_tokens import sanitize_python_code
from formulaic.parser.types import ASTNode, Operator, OrderedSet

from twophase._inputs.formulas.expression import Expression, canonical
from twophase._inputs.formulas.limits import MAX_COLUMNS, check_width
from twophase._inputs.formulas.syntax import COMPARISONS, LOGIC, Token, to_python, tokenize

Term = tuple[Expression, ...]
_MAX_PRODUCTS = 100_000
_TERM_OPERATORS = ("+", "-", "*", "/", ":", "^", "**", "%in%")


@dataclass(frozen=True)
class Parsed:
    """A formula's response, its terms without the intercept, and each factor as it was typed."""

    response: Expression | None
    terms: tuple[Term, ...]
    has_intercept: bool
    typed: dict[str, str]

    @property
    def factors(self) -> list[Expression]:
        """The factors of the terms, each once."""
        return list(dict.fromkeys(factor for term in self.terms for factor in term))


class _OperatorsOfR(DefaultOperatorResolver):
    """formulaic's operators, but ``a %in% b`` is ``a:b`` and does not bring in ``b``."""

    @property
    def operators(self) -> list[Operator]:
        def nested(inner: Any, outer: Any) -> Any:
            return OrderedSet(reduce(mul, outer, term) for term in inner)

        own = Operator("in", arity=2, precedence=250, associativity="left", to_terms=nested)
        return [own, *(each for each in super().operators if each.symbol != "in")]


_PARSER = DefaultFormulaParser(operator_resolver=_OperatorsOfR())


@lru_cache(maxsize=256)
def parse(text: str, quoted: tuple[str, ...], r_style: bool = True) -> Parsed:
    """Parse a formula. ``quoted`` names the columns that Python would misread in its code."""
    reader = _Reader(text, quoted, r_style)
    try:
        left, right = _sides(tokenize(text))
        response = reader.response(left) if left else None
        outline = reader.outline(right)
        check_width(_count_terms(_PARSER.get_ast(outline)) - 1)
        expanded = formulaic.Formula(outline, _parser=_PARSER)
    except (FormulaicError, SyntaxError) as error:
        reason = str(error.msg if isinstance(error, SyntaxError) else error).partition("\n")[0]
        reason = re.sub(r"factor_\d+", lambda found: reader.factors[found[0]].text, reason)
        raise ValueError(f"Cannot read the formula {text!r}: {reason}") from error
    names = [[factor.expr for factor in term.factors] for term in expanded if term != "1"]
    if not {name for term in names for name in term} <= reader.factors.keys():
        raise ValueError(f"In {text!r}, put arithmetic inside I(), as in I(2 * x).")
    terms = tuple(tuple(reader.factors[name] for name in term) for term in names)
    typed = {factor.text: _as_typed(factor.text, text) for factor in reader.factors.values()}
    return Parsed(response, terms, len(terms) < len(expanded), typed)


def _sides(tokens: tuple[Token, ...]) -> tuple[tuple[Token, ...], tuple[Token, ...]]:
    words = [token.text for token in tokens]
    place = words.index("~") if "~" in words else -1
    if "+" in words[: max(place, 0)] or {"~", "|"}.intersection(words[place + 1 :]):
        raise SyntaxError("it must have one response and one right-hand side.")
    return tokens[: max(place, 0)], tokens[place + 1 :]


class _Reader:
    """Finds a formula's factors, so that formulaic sees only names for them."""

    def __init__(self, text: str, quoted: tuple[str, ...], r_style: bool) -> None:
        self.text, self.quoted, self.r_style = text, quoted, r_style
        self.factors: dict[str, Expression] = {}
        self._names: dict[tuple[str, bool], str] = {}

    def response(self, tokens: tuple[Token, ...]) -> Expression:
        """Read the left-hand side, all of which is one expression."""
        while len(tokens) == 1 and tokens[0].inside:
            tokens = tokens[0].inside
        return self._expression(tokens)

    def outline(self, tokens: tuple[Token, ...]) -> str:
        """Write the terms with a plain name for each factor."""
        return " ".join(map(self._outlined, _with_calls(tokens)))

    def _outlined(self, tokens: tuple[Token, ...]) -> str:
        first = tokens[0]
        word, inside = first.text, first.inside
        if word == ".":
            raise SyntaxError(
                "a dot would bring in every column, ids and sampling flags too. Name the covariates."
            )
        if word in COMPARISONS | LOGIC:
            raise SyntaxError(f"put a condition with {word} inside I(), as in I(age > 50).")
        if word in _TERM_OPERATORS or re.fullmatch(r"[\d.]+", word):
            return word
        if inside is None or len(tokens) > 1:
            return self._name(self._expression(tokens))
        words = [token.text for token in inside]
        if words[:1] == ["1"] and "|" in words:
            raise SyntaxError("random effects such as (1 | id) are not available.")
        if word == "{" or not (COMPARISONS | LOGIC).isdisjoint(words):
            return self._name(self._expression(inside))
        return f"({self.outline(inside)})"

    def _name(self, factor: Expression) -> str:
        key = (factor.text if factor.is_name else canonical(factor.code), factor.is_name)
        name = self._names.setdefault(key, f"factor_{len(self._names)}")
        self.factors.setdefault(name, factor)
        return name

    def _expression(self, tokens: tuple[Token, ...]) -> Expression:
        if not tokens:
            raise SyntaxError("some brackets are empty.")
        if len(tokens) == 1 and re.fullmatch(r"[\w.]+|`.*`", tokens[0].text):
            return Expression(tokens[0].text.strip("`"), is_name=True)
        typed = re.sub(r"\s*\n\s*", " ", self.text[tokens[0].start : tokens[-1].end])
        if not self.r_style:
            tidied = sanitize_python_code(typed)
            return Expression(tidied, False, tidied, r_style=False)
        code = to_python(tokens, self.quoted)
        meaning = canonical(code)
        try:  # statsmodels' label is the code as Python prints it, which may lose R's brackets
            tidied = sanitize_python_code(typed)
            if "^" not in typed and canonical(to_python(tokenize(tidied), self.quoted)) == meaning:
                typed = tidied
        except SyntaxError:
            pass
        return Expression(typed, False, code)


def _with_calls(tokens: tuple[Token, ...]) -> Iterator[tuple[Token, ...]]:
    """Join each name to the calls, subscripts and attributes that follow it."""
    start = 0
    for place, token in enumerate(tokens[1:], 1):
        continues = token.text in ("(", "[") or re.match(r"\.[^\W\d]", token.text)
        if not continues or tokens[place - 1].text in _TERM_OPERATORS:
            yield tokens[start:place]
            start = place
    if tokens:
        yield tokens[start:]


def _as_typed(label: str, text: str) -> str:
    """Give a factor the double quotes that it was typed with, which formulaic replaces."""
    doubled = label.replace("'", '"')
    return doubled if "".join(doubled.split()) in "".join(text.split()) else label


def _count_terms(tree: Any) -> int:
    """Bound the number of terms, so that ``a*b*...*z`` is refused before it is expanded."""
    total, pending = 0, [tree]
    while pending:
        node = pending.pop()
        symbol = node.operator.symbol if isinstance(node, ASTNode) else None
        if symbol is None:
            total += 1
        elif symbol in ("*", ":"):
            first, second = map(_count_terms, node.args)
            total += first * second + (first + second) * (symbol == "*")
        elif symbol in ("**", "^") and str(node.args[1]).isdigit():
            base = _count_terms(node.args[0])
            power = min(int(str(node.args[1])), 64)
            distinct = sum(math.comb(base, order) for order in range(1, power + 1))
            if distinct <= MAX_COLUMNS and base**power > _MAX_PRODUCTS:
                raise ValueError(
                    f"A power in the formula passes the limit of {_MAX_PRODUCTS:,} products."
                )
            total += distinct
        else:
            pending.extend(node.args)
    return total
