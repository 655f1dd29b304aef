"""SQL conditions on a row's columns, as `where` and `erase --where` take them. sqlglot parses them."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import sqlglot
from sqlglot import exp, tokens

from lakemill.errors import UsageError
from lakemill_etl.readers import comparing
from lakemill_etl.readers.comparing import Truth, Unclear, both, either, negated

Row = Mapping[str, Any]  # the value of each of a condition's columns, with None for one that is null or absent
Evaluate = Callable[[Row], Any]

_SUPPORTED = (
    "comparisons, AND, OR, NOT, IN, BETWEEN, LIKE, ILIKE, IS NULL, lower, upper, trim, length, coalesce and CAST"
)
_ORDERINGS = {exp.GT: operator.gt, exp.GTE: operator.ge, exp.LT: operator.lt, exp.LTE: operator.le}
_ON_TEXT: dict[type, Callable[[str], str]] = {exp.Lower: str.lower, exp.Upper: str.upper, exp.Trim: str.strip}


class _Sql(sqlglot.Dialect):
    """Standard SQL, in which names may also be quoted as Spark quotes them."""

    class Tokenizer(tokens.Tokenizer):
        IDENTIFIERS = ['"', "`"]


@dataclass(frozen=True)
class Condition:
    columns: tuple[str, ...]  # each as a field's path, such as a.b[0]
    holds: Callable[[Row], Truth]


@cache
def condition(sql: str) -> Condition:
    try:
        statements = [statement for statement in sqlglot.parse(sql, dialect=_Sql) if statement]
    except sqlglot.errors.SqlglotError as error:
        near = next((f' near "{each["highlight"]}"' for each in getattr(error, "errors", [])), "")
        raise UsageError(
            f"The condition {sql!r} is not valid SQL{near}. Put text in single quotes, and unusual names in double."
        ) from None
    if len(statements) != 1:
        raise UsageError(f"{sql!r} should be one condition, such as: license = 'mit'")
    compiler = _Compiler(sql)
    holds = compiler.truth(statements[0])
    if not compiler.columns:
        raise UsageError(f"The condition {sql!r} names no column. Single quotes make text: write a name without them.")
    return Condition(tuple(compiler.columns), holds)


class _Compiler:
    """Turns a syntax tree into a function of a row, and notes the columns that it reads."""

    def __init__(self, sql: str) -> None:
        self._sql = sql
        self.columns: dict[str, None] = {}

    def truth(self, node: Any) -> Callable[[Row], Truth]:
        value, name = self._value(node), node.sql()
        return lambda row: comparing.as_truth(value(row), name)

    def _value(self, node: Any) -> Evaluate:
        if node.args.get("negate"):  # NOT LIKE
            node = node.copy()
            node.set("negate", None)
            return _applied(negated, self._value(node))
        match node:
            case exp.Paren():
                return self._value(node.this)
            case exp.Column() | exp.Dot() | exp.Bracket():
                path = self._path(node)
                self.columns[path] = None
                return lambda row: comparing.plain(row[path])
            case exp.Literal() | exp.Boolean() | exp.Null() | exp.Neg(this=exp.Literal(is_number=True)):
                constant = node.to_py()
                return lambda row: constant
            case exp.And() | exp.Or():
                terms, join = [self.truth(term) for term in node.flatten()], both if type(node) is exp.And else either
                return lambda row: reduce(join, [term(row) for term in terms])
            case exp.Not():
                return _applied(negated, self.truth(node.this))
            case exp.Predicate() | exp.Escape():
                return self._predicate(node)
        return self._function(node)

    def _predicate(self, node: Any) -> Evaluate:
        if isinstance(node, exp.Escape) and node.expression.is_string and len(node.expression.name) == 1:
            return self._like(node.this, node.expression.name)
        name, left = node.sql(), self._value(node.this)
        match node:
            case exp.Like() | exp.ILike():
                return self._like(node, None)
            case exp.Is(expression=exp.Null()):
                return _applied(lambda value: value if isinstance(value, Unclear) else value is None, left)
            case exp.Is(expression=exp.Boolean()):
                wanted, truth = node.expression.this, self.truth(node.this)
                return _applied(lambda value: value if isinstance(value, Unclear) else value is wanted, truth)
            case exp.In() if node.args.get("field"):
                items = self._value(node.args["field"])
                return lambda row: comparing.within(left(row), items(row), name)
            case exp.In() if node.expressions:
                choices = [self._value(choice) for choice in node.expressions]
                return lambda row: comparing.within(left(row), [choice(row) for choice in choices], name)
            case exp.Between() if not node.args.get("symmetric"):
                low, high = self._value(node.args["low"]), self._value(node.args["high"])
                return lambda row: both(
                    comparing.ordered(operator.ge, left(row), low(row), name),
                    comparing.ordered(operator.le, left(row), high(row), name),
                )
            case exp.EQ() | exp.NEQ() if not isinstance(node.expression, exp.Null):
                right = self._value(node.expression)
                equal: Evaluate = lambda row: comparing.equal(left(row), right(row), name)  # noqa: E731
                return equal if type(node) is exp.EQ else _applied(negated, equal)
            case exp.GT() | exp.GTE() | exp.LT() | exp.LTE():
                right, compare = self._value(node.expression), _ORDERINGS[type(node)]
                return lambda row: comparing.ordered(compare, left(row), right(row), name)
        raise self._unsupported(node)

    def _like(self, node: Any, escape: str | None) -> Evaluate:
        if not isinstance(node, exp.Like | exp.ILike) or not node.expression.is_string:
            raise self._unsupported(node)
        pattern, wanted = (
            _pattern(node.expression.name, escape, isinstance(node, exp.ILike)),
            not node.args.get("negate"),
        )
        return self._of_text(node, lambda text: bool(pattern.fullmatch(text)) is wanted)

    def _function(self, node: Any) -> Evaluate:
        match node:
            case exp.Lower() | exp.Upper() | exp.Trim() if not (node.expression or node.args.get("position")):
                return self._of_text(node, _ON_TEXT[type(node)])
            case exp.Length():
                return _applied(comparing.length, self._value(node.this))
            case exp.Coalesce():
                choices = [self._value(choice) for choice in (node.this, *node.expressions)]
                return lambda row: next((value for choice in choices if (value := choice(row)) is not None), None)
            case exp.Cast() if convert := _conversion(node.to):
                value, name = self._value(node.this), node.sql()
                if node.this.is_string and convert(node.this.name) is None:
                    raise UsageError(f"In the condition {self._sql!r}, {node.this.sql()} is no {node.to.sql()}.")
                return lambda row: comparing.cast(value(row), convert, None if node.args.get("safe") else name)
        raise self._unsupported(node)

    def _of_text(self, node: Any, function: Callable[[str], Any]) -> Evaluate:
        value, name = self._value(node.this), node.sql()

        def evaluate(row: Row) -> Any:
            text = comparing.cast(value(row), comparing.as_text, name)
            return text if text is None or isinstance(text, Unclear) else function(text)

        return evaluate

    def _path(self, node: Any) -> str:
        match node:
            case exp.Column(this=exp.Identifier()):
                return ".".join(part.name for part in node.parts)
            case exp.Dot(expression=exp.Identifier()):
                return f"{self._path(node.this)}.{node.expression.name}"
            case exp.Bracket(expressions=[index]) if index.is_string or index.is_int:
                return self._path(node.this) + (f".{index.name}" if index.is_string else f"[{index.to_py()}]")
        raise self._unsupported(node)

    def _unsupported(self, node: Any) -> UsageError:
        return UsageError(f"In the condition {self._sql!r}, {node.sql()} is not supported. Use {_SUPPORTED}.")


def _applied(function: Callable[[Any], Any], value: Evaluate) -> Evaluate:
    return lambda row: function(value(row))


def _conversion(kind: exp.DataType) -> Callable[[Any], Any] | None:
    if kind.is_type("date"):
        return comparing.as_day
    conversions = (
        (exp.DataType.TEXT_TYPES, comparing.as_text),
        (exp.DataType.INTEGER_TYPES, comparing.as_integer),
        (exp.DataType.REAL_TYPES, comparing.as_number),
        (("timestamp", "timestamptz", "datetime"), comparing.as_time),
        (("boolean",), comparing.as_boolean),
    )
    return next((convert for types, convert in conversions if kind.is_type(*types)), None)


def _pattern(like: str, escape: str | None, any_case: bool) -> re.Pattern[str]:
    runs, characters = [""], iter(like)  # the runs between the % signs
    for character in characters:
        if character == escape:
            runs[-1] += re.escape(next(characters, character))
        elif character == "%":
            runs.append("")
        else:
            runs[-1] += "." if character == "_" else re.escape(character)
    # Each inner run takes its first match for good, so that the time stays linear in the text.
    inner = "".join(f"(?>.*?{run})" for run in runs[1:-1])
    return re.compile(runs[0] + inner + (f".*{runs[-1]}" if len(runs) > 1 else ""), re.S | (re.I if any_case else 0))
