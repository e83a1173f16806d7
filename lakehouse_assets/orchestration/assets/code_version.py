"""A version of a table's code: its function, and what that uses of the user's project.

It is read from source, so every process finds the same one. Only a factory's arguments count by value.
"""

import ast
import hashlib
import inspect
import linecache
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import dagster as dg
from pydantic import BaseModel

from lakehouse_assets.orchestration.declarations import In, selected
from lakehouse_assets.orchestration.steps.derived_table import HELPERS

Name = tuple[str, ...]  # a dotted name's parts

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_OURS = ("lakehouse_assets", "storage_core")
_PLAIN = (str, bytes, int, float, bool, Decimal, time, timedelta, type(None))  # not subclasses, as dg.EnvVar
_DEEPEST = 8  # levels of an argument, which may hold itself


def fingerprint(function: Callable[..., Any], inputs: Mapping[str, In]) -> str:
    """It leaves out the decorator, so that a new owner or tag recomputes nothing."""
    text = getattr(function, "__qualname__", "")
    with suppress(OSError, TypeError):
        lines = inspect.getsource(function).splitlines()
        text = "\n".join(
            lines[next((at for at, line in enumerate(lines) if line.lstrip().startswith("def ")), 0) :]
        )
    read = sorted(
        (name, one.table, str(one.window), selected(one), one.where, one.changes)
        for name, one in inputs.items()
    )
    mappings = "".join(_spelt(inputs[name].partition_mapping) for name in sorted(inputs))
    own, helpers = _hash(f"{text}{read}{mappings}"), _Helpers(function).texts
    return own + HELPERS + _hash("\n".join(sorted(helpers))) if helpers else own


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _spelt(mapping: dg.PartitionMapping | None) -> str:
    """The same in every process, which the repr of a set or of a user's own class is not."""
    if isinstance(mapping, dg.PartitionMapping) and type(mapping).__module__.startswith("dagster."):
        return dg.serialize_value(mapping)  # type: ignore[arg-type]
    return type(mapping).__qualname__ if mapping is not None else ""


class _Module(NamedTuple):
    file: str
    name: str
    package: str


class _SourceFile(NamedTuple):
    """A module's statements by the names that they set, its imports, and its functions by first line."""

    statements: dict[str, list[ast.stmt]]
    imports: dict[str, list[str]]  # "*" has the modules that are imported whole
    functions: dict[int, list[ast.AST]]


class _Helpers:
    """`texts` are the project's functions, classes and assignments that a function comes to use."""

    def __init__(self, function: Any) -> None:
        self.texts: set[str] = set()
        self._seen: set[object] = set()
        self._top = str(getattr(_plain(function), "__module__", "")).partition(".")[0]
        self._function(function, own=True)

    def _function(self, given: Any, *, own: bool = False) -> None:
        function = _plain(given)
        if isinstance(given, partial):
            self.texts.add(self._value([given.args, given.keywords]))
        if not inspect.isfunction(function) or function in self._seen:
            return
        self._seen.add(function)
        code, scope = function.__code__, function.__globals__
        module = _Module(code.co_filename, scope.get("__name__", ""), scope.get("__package__") or "")
        if not own and not self._is_users(module):
            return
        outer = _locals_around(code)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not set yet.
                outer[variable] = cell.cell_contents
                self._function(outer[variable])
        for node in _source(module).functions.get(code.co_firstlineno, ()):
            if not own or function is not inspect.unwrap(given):
                self.texts.add(ast.unparse(node))
            decorators = getattr(node, "decorator_list", ())
            for name in _names(
                node, [it for it in decorators if re.match(r"(\w+\.)*table\(", ast.unparse(it))]
            ):
                if name[0] in outer:
                    self._local(module, node, name[0], outer)
                elif name[0] not in code.co_freevars:
                    self._name(module, name)

    def _local(self, module: _Module, inner: ast.AST, variable: str, outer: Mapping[str, Any]) -> None:
        """A variable of the factory around `inner`. One that it computes counts by its source."""
        if (inner, variable) in self._seen:
            return
        self._seen.add((inner, variable))
        arguments, assignments = _bindings(_source(module), inner, variable)
        if (arguments or not assignments) and (value := self._value(outer[variable])):
            self.texts.add(f"{variable} = {value}")
        for assignment in assignments:
            self.texts.add(ast.unparse(assignment))
            for name in _names(assignment):
                if name[0] in outer:
                    self._local(module, inner, name[0], outer)
                else:
                    self._name(module, name)

    def _value(self, value: Any, depth: int = 0) -> str:
        """Plain data as text. Other objects and a clock's readings vary by process, so are left out."""
        if is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name, None) for field in fields(value)}
        if isinstance(value, dict | BaseModel):
            value = list(dict(value).items())
        if isinstance(value, list | tuple | set | frozenset) and depth < _DEEPEST:
            parts = [self._value(part, depth + 1) for part in value]
            return str(parts if isinstance(value, list | tuple) else sorted(parts))
        if isinstance(value, date | time) and getattr(value, "microsecond", None):
            return ""
        if type(value) in _PLAIN or isinstance(value, date | Enum):
            return f"{type(value).__name__} {value!s}"
        self._function(value)
        return ""

    def _name(self, module: _Module, name: Name) -> None:
        if (module, name) in self._seen:
            return
        self._seen.add((module, name))
        source = _source(module)
        for statement in source.statements.get(name[0], ()):
            if (module, statement) not in self._seen:
                self._seen.add((module, statement))
                self.texts.add(ast.unparse(statement))
                for used in _names(statement):
                    self._name(module, used)
        targets = [(it, name[1:]) for it in source.imports.get(name[0], ())]
        for target, rest in targets + [(it, name) for it in source.imports.get("*", ())]:
            with suppress(ImportError):
                self._imported((*resolve_name(target, module.package).split("."), *rest))

    def _imported(self, name: Name) -> None:
        """Follow a full name, such as package.module.function, without importing anything."""
        path = None
        for count in range(1, len(name) + 1):
            dotted = ".".join(name[:count])
            if loaded := sys.modules.get(dotted):
                file, path = vars(loaded).get("__file__"), vars(loaded).get("__path__")
            elif spec := PathFinder.find_spec(dotted if count == 1 else name[count - 1], path):
                file, path = spec.origin, spec.submodule_search_locations
            else:
                return
            if file:
                module = _Module(file, dotted, dotted if path is not None else dotted.rpartition(".")[0])
                if not self._is_users(module):
                    return
                # A module that is passed around may be used for anything.
                for used in [name[count:]] if name[count:] else [(it,) for it in _source(module).statements]:
                    self._name(module, used)
            if path is None:
                return

    def _is_users(self, module: _Module) -> bool:
        top, file = module.name.partition(".")[0], Path(module.file)
        installed = {"site-packages", "dist-packages"} & set(file.parts)
        library = installed or file.is_relative_to(sysconfig.get_path("stdlib"))
        return file.suffix == ".py" and top not in _OURS and (top == self._top or not library)


def _plain(function: Any) -> Any:
    """The function behind decorators, partial applications and methods."""
    while isinstance(function, partial) or inspect.ismethod(function):
        function = function.func if isinstance(function, partial) else function.__func__
    return (
        inspect.unwrap(function)
        if inspect.isfunction(function) or hasattr(function, "cache_info")
        else function
    )


def _locals_around(code: CodeType) -> dict[str, Any]:
    """The variables of the function that defines this code, if it is still running."""
    frame = inspect.currentframe()
    while frame and not any(constant is code for constant in frame.f_code.co_consts):
        frame = frame.f_back
    return dict(frame.f_locals) if frame and frame.f_code.co_flags & inspect.CO_NEWLOCALS else {}


def _bindings(source: _SourceFile, inner: ast.AST, variable: str) -> tuple[bool, list[ast.AST]]:
    """Whether the functions around `inner` take this variable as an argument, and their assignments to it."""
    line = getattr(inner, "lineno", 0)
    around = [
        node
        for first, nodes in source.functions.items()
        for node in nodes
        if node is not inner and first <= line <= getattr(node, "end_lineno", 0)
    ]
    parts = [part for node in around for part in ast.walk(node)]
    return any(isinstance(it, ast.arg) and it.arg == variable for it in parts), [
        it
        for it in parts
        if isinstance(it, ast.Assign | ast.AnnAssign | ast.AugAssign) and variable in _set_by(it)
    ]


def _source(module: _Module) -> _SourceFile:
    linecache.checkcache(module.file)
    return _parsed("".join(linecache.getlines(module.file)))


@lru_cache(maxsize=128)
def _parsed(text: str) -> _SourceFile:
    found = _SourceFile(defaultdict(list), defaultdict(list), defaultdict(list))
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return found
    for statement in tree.body:
        for name in set(_set_by(statement)):
            found.statements[name].append(statement)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                found.imports[alias.asname or top].append(alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (f"{node.module}." if node.module else "")
            for alias in node.names:
                target = (
                    base.removesuffix("." if node.module else "") if alias.name == "*" else base + alias.name
                )
                found.imports[alias.asname or alias.name].append(target)
        elif isinstance(node, _FUNCTIONS):
            first = min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))
            found.functions[first].append(node)
    return found


def _set_by(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds or alters, as in `RATES["eu"] = 2` and `RATES.update(...)`."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store):
        for root in node.elts if isinstance(node, ast.Tuple | ast.List) else [node]:
            while inner := getattr(root, "func", None) or getattr(root, "value", None):
                if not isinstance(root := inner, ast.AST):
                    break
            if isinstance(root, ast.Name):
                yield root.id
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _set_by(child)


def _names(node: ast.AST, without: Iterable[ast.AST] = ()) -> Iterator[Name]:
    """The dotted names that some code takes from its module."""
    if isinstance(node, _FUNCTIONS):
        inside = [
            part
            for line in (node.body if isinstance(node.body, list) else [node.body])
            for part in ast.walk(line)
        ]
        local = {it.arg for it in ast.walk(node.args) if isinstance(it, ast.arg)}
        local |= {it.id for it in inside if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}
        local -= {name for it in inside if isinstance(it, ast.Global) for name in it.names}
        for child in ast.iter_child_nodes(node):
            if child not in without:
                yield from (name for name in _names(child) if name[0] not in local or child is node.args)
        return
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield (node.id, *parts)
    for child in ast.iter_child_nodes(node):
        yield from _names(child)
