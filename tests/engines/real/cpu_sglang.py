"""`python -m sglang.launch_server` on a machine with no GPU. Runs in SGLang's own environment.

SGLang imports two compiled packages that have no CPU wheel. With `--attention-backend
torch_native` and a text model it calls neither, so they only have to be importable.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

ABSENT = ("sgl_kernel", "torchvision")


class AbsentModule(ModuleType):
    __version__ = "0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if self.__name__.startswith("sgl_kernel"):
            # A kernel that did nothing would give wrong numbers, so calling one must fail.
            return MagicMock(side_effect=NotImplementedError(f"{self.__name__}.{name}"))
        return MagicMock()


class AbsentModuleImporter:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        pass


# Outside the guard below, because SGLang's child processes import this file again.
sys.meta_path.append(AbsentModuleImporter())

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
