"""An import hook that keeps the old names in `pdcore.old_names` working."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from pdcore.old_names import MODULES, NAMES


def install() -> None:
    """Each package calls this as it is imported, so that it comes before any old path."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def skip_old_arguments() -> None:
    """For a process that runs only today's code. Each old argument would cost it an extra call."""
    for finder in sys.meta_path:
        if isinstance(finder, _Finder):
            finder.forget_arguments()


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self._renames: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for old, new in NAMES.items():
            module, _, name = old.partition(":")
            self._renames[module][name] = new

    def forget_arguments(self) -> None:
        for module, renames in self._renames.items():
            self._renames[module] = {old: new for old, new in renames.items() if "(" not in old}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _MovedModule())
        spec = PathFinder.find_spec(name, path) if name in self._renames else None
        if spec and spec.loader:
            spec.loader = _WithOldNames(spec.loader, self._renames[name])
        return spec


class _MovedModule(Loader):
    """Both paths give the same module object, so a patch through one is seen through the other."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


class _WithOldNames(Loader):
    def __init__(self, loader: Loader, renames: dict[str, str]) -> None:
        self._loader, self._renames = loader, renames

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        moved: dict[str, str] = {}
        attributes: dict[str, str] = {}
        arguments: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for old, new in self._renames.items():
            path, _, argument = old.removesuffix(")").partition("(")
            if argument:
                arguments[path][argument] = new
            elif "." in path:
                attributes[path] = new
            else:
                moved[path] = new if ":" in new else f"{module.__name__}:{new}"
        for path in arguments.keys() - attributes.keys():
            _alias_arguments(module, path, arguments[path])
        for path, new in attributes.items():  # These come second, to share the wrappers above.
            owner, _, attribute = path.partition(".")
            _alias_attribute(getattr(module, owner), attribute, new)
            if path in arguments:  # Only the old name is wrapped, so the new one stays fast.
                _alias_arguments(module, path, arguments[path])
        vars(module)["__getattr__"] = functools.partial(_look_up, module.__name__, moved)


def _look_up(module: str, moved: dict[str, str], name: str) -> Any:
    """A moved name is imported only on use, since its new module may import this one."""
    if name == "__all__":  # `from module import *` asks for this.
        return [name for name in (*vars(sys.modules[module]), *moved) if not name.startswith("_")]
    if name not in moved:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(moved[name])


def _alias_attribute(cls: type, old: str, new: str) -> None:
    if inspect.isroutine(getattr(cls, new, None)):
        setattr(cls, old, inspect.getattr_static(cls, new))
        _share_overrides(cls, old, new)
    else:
        setattr(cls, old, property(lambda s: getattr(s, new), lambda s, v: setattr(s, new, v)))


def _share_overrides(cls: type, old: str, new: str) -> None:
    """A subclass that overrides a method under either name then overrides it under both."""
    earlier = vars(cls).get("__init_subclass__")

    def on_subclass(subclass: Any, /, **keywords: Any) -> None:
        if earlier:
            earlier.__func__(subclass, **keywords)
        else:
            super(cls, subclass).__init_subclass__(**keywords)  # type: ignore[arg-type]
        for given, other in ((old, new), (new, old)):
            if given in vars(subclass) and other not in vars(subclass):
                setattr(subclass, other, vars(subclass)[given])

    cls.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment]


def _alias_arguments(module: ModuleType, path: str, renamed: dict[str, str]) -> None:
    class_name, _, name = path.rpartition(".")
    owner = getattr(module, class_name) if class_name else module
    if inspect.isclass(cls := getattr(owner, name)):
        owner, name = cls, "__init__"
    declared = inspect.getattr_static(owner, name)
    if isinstance(declared, classmethod | staticmethod):
        setattr(owner, name, type(declared)(_accepting(renamed, declared.__func__)))
    else:
        setattr(owner, name, _accepting(renamed, declared))


def _accepting(renamed: dict[str, str], function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, taking its arguments under their old names as well."""

    def call(*args: Any, **keywords: Any) -> Any:
        if keywords:
            keywords = {renamed.get(name, name): value for name, value in keywords.items()}
        return function(*args, **keywords)

    async def call_async(*args: Any, **keywords: Any) -> Any:
        return await call(*args, **keywords)

    wrapper = call_async if inspect.iscoroutinefunction(function) else call
    either = functools.wraps(function)(wrapper)
    # An old program that inspects the signature must find the names that it knows.
    signature, old = inspect.signature(function), {new: old for old, new in renamed.items()}
    parameters = [p.replace(name=old.get(p.name, p.name)) for p in signature.parameters.values()]
    vars(either)["__signature__"] = signature.replace(parameters=parameters)
    return either
