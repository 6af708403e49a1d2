"""Reads a function's parameters from its source, because importing it would make --help wait seconds for torch."""

import ast
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

import docstring_parser

from ssl_framework.options import Option

Definition = TypeVar("Definition", ast.FunctionDef, ast.ClassDef)


def find(kind: type[Definition], name: str, statements: Iterable[ast.stmt]) -> Definition:
    return next(each for each in statements if isinstance(each, kind) and each.name == name)


def parameters_of(function: ast.FunctionDef, docstring: str) -> dict[str, Option]:
    """Each type is given as text. A missing default is `...`, and one that isn't a literal is None."""
    helps = {each.arg_name: each.description or "" for each in docstring_parser.parse(docstring).params}
    given, parameters = function.args, {}
    defaults = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    for each, expression in zip([*given.args, *given.kwonlyargs], defaults, strict=True):
        default = None
        with suppress(ValueError):
            default = ... if expression is None else ast.literal_eval(expression)
        if each.annotation:  # `self` has none
            parameters[each.arg] = Option(ast.unparse(each.annotation), helps.get(each.arg, ""), default)
    return parameters
