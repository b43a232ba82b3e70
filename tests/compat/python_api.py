"""Describes the public Python names of a source tree, and compares them with a release's.

Run as a script, it prints the names of the source on the path, which is how `record.py` uses it.
A line holds one name, as `module:name`, and then its arguments if it can be called.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
from enum import Enum

PACKAGES = ("bootstrap", "pdcore", "pdgate", "router", "workers")


def arguments_of(value):
    """Such as ["a", "b=", "*", "c"], where "=" marks a default. None if it has no signature."""
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return None
    if inspect.isclass(value) and (
        issubclass(value, Enum) or getattr(value, "_is_protocol", False)
    ):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return None
    words = []
    for parameter in parameters:
        if parameter.kind == parameter.VAR_KEYWORD:
            words.append("**")
        elif parameter.kind == parameter.VAR_POSITIONAL:
            words += ["...", "*"]
        else:
            if parameter.kind == parameter.KEYWORD_ONLY and "*" not in words:
                words.append("*")
            words.append(parameter.name + "=" * (parameter.default is not parameter.empty))
    return words


def why_incompatible(old, new):
    """Why a call that fitted the old arguments may not fit the new ones, or None."""
    if new is None:
        return "it can no longer be called"
    old_positional, new_positional = (_names(w[: [*w, "*"].index("*")]) for w in (old, new))
    if new_positional[: len(old_positional)] != old_positional:
        return f"its arguments were {old_positional}, and are {new_positional}"
    if lost := set(_names(old)) - set(_names(new)) - {"*"}:
        return f"it no longer takes {sorted(lost)}"
    required = {word for word in new if not word.endswith("=")} - {"*", "**", "..."}
    return f"it now requires {sorted(required - set(old))}" if required - set(old) else None


def _names(words):
    return [word.removesuffix("=") for word in words]


def problem_with(line):
    """What is wrong with today's version of a recorded name, or None."""
    name, called, arguments = line.removesuffix(")").partition("(")
    module, _, path = name.partition(":")
    value = importlib.import_module(module)
    for part in filter(None, path.split(".")):
        if not hasattr(value, part):
            is_field = inspect.isclass(value) and part in _instance_attributes(value)
            return None if is_field else "it is gone"
        value = getattr(value, part)
    return why_incompatible(arguments.split(), arguments_of(value)) if called else None


def _instance_attributes(cls):
    """The fields that a class and its bases declare, or assign to `self`."""
    ours = (base for base in cls.__mro__ if base.__module__.partition(".")[0] in PACKAGES)
    return {name for base in ours for name in _own_attributes(base)}


@functools.cache
def _own_attributes(cls):
    return set(vars(cls).get("__annotations__", ())) | {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(cls)))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def _defined(body):
    """The names that these statements define."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from ((n.id, node) for n in ast.walk(target) if isinstance(n, ast.Name))


def _line(name, value):
    arguments = arguments_of(value)
    return name if arguments is None else f"{name}({' '.join(arguments)})"


def _lines_of(module):
    yield module.__name__
    with open(module.__file__, encoding="utf-8") as source:
        tree = ast.parse(source.read())
    for name, node in _defined(tree.body):
        if name.startswith("_") or name == "log":
            continue
        value = getattr(module, name)
        yield _line(f"{module.__name__}:{name}", value)
        if isinstance(node, ast.ClassDef):
            for member in sorted({*dict(_defined(node.body)), *_instance_attributes(value)}):
                if not member.startswith("_"):
                    yield _line(f"{module.__name__}:{name}.{member}", getattr(value, member, None))


def record():
    for package in map(importlib.import_module, PACKAGES):
        yield from _lines_of(package)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not found.name.endswith("__main__"):
                yield from _lines_of(importlib.import_module(found.name))


if __name__ == "__main__":
    print(*dict.fromkeys(record()), sep="\n")
