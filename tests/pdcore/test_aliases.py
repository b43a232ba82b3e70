"""The import hook behind old names, on a made-up package and on our own table."""

import importlib
import inspect
import pickle
import sys

import pytest

from pdcore import aliases, old_names

SOURCE = """
from dataclasses import dataclass

@dataclass
class Basket:
    size: int = 1

    def grow(self, amount=1):
        self.size += amount
        return self.size

    @classmethod
    def empty(cls, spare=0):
        return cls(spare)

    @staticmethod
    def unit(plural=False):
        return "eggs" if plural else "egg"

def price(count, *, tax=0):
    return count + tax

async def fetch(count):
    return count
"""
NAMES = {
    "shop.new:Crate": "Basket",
    "shop.new:RATE": "shop.other:TAX_RATE",
    "shop.new:Basket.volume": "size",
    "shop.new:Basket.swell": "grow",
    "shop.new:Basket.blank": "empty",
    "shop.new:Basket(volume)": "size",
    "shop.new:Basket.grow(by)": "amount",
    "shop.new:Basket.empty(slack)": "spare",
    "shop.new:Basket.unit(many)": "plural",
    "shop.new:price(n)": "count",
    "shop.new:price(levy)": "tax",
    "shop.new:fetch(n)": "count",
}


@pytest.fixture
def old(tmp_path, monkeypatch):
    """The module `shop.new`, imported by its old path."""
    (package := tmp_path / "shop").mkdir()
    (package / "__init__.py").touch()
    (package / "new.py").write_text(SOURCE)
    (package / "other.py").write_text("import shop.new\nTAX_RATE = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(aliases, "MODULES", {"shop.old": "shop.new"})
    monkeypatch.setattr(aliases, "NAMES", NAMES)
    others = [finder for finder in sys.meta_path if type(finder).__module__ != aliases.__name__]
    monkeypatch.setattr(sys, "meta_path", others)
    aliases.install()
    yield importlib.import_module("shop.old")
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_an_old_path_gives_the_same_module(old):
    import shop.new
    from shop import old as by_attribute

    assert old is shop.new is by_attribute
    assert old.__spec__.name == "shop.new"
    assert "def price" in inspect.getsource(old)


def test_a_renamed_or_moved_name_is_the_same_object(old):
    from shop.old import RATE, Crate

    assert (Crate, RATE) == (old.Basket, 7)
    assert pickle.loads(b"cshop.old\nCrate\n.") is old.Basket
    with pytest.raises(AttributeError, match="no attribute 'Sack'"):
        _ = old.Sack


def test_a_star_import_brings_the_old_names(old):
    names = {}
    exec("from shop.old import *", names)

    assert (names["Crate"], names["RATE"], names["price"]) == (old.Basket, 7, old.price)


def test_a_renamed_attribute_is_read_and_written(old):
    basket = old.Basket.blank()
    basket.volume = 5

    assert (basket.size, basket.swell(2), basket.volume) == (5, 7, 7)


def test_an_argument_is_taken_under_both_names(old):
    assert old.price(n=2, levy=3) == old.price(count=2, tax=3) == old.price(2, tax=3) == 5
    assert old.Basket(volume=3) == old.Basket(size=3)
    assert old.Basket().grow(by=2) == old.Basket().grow(amount=2) == 3
    assert list(inspect.signature(old.price).parameters) == ["n", "levy"]


def test_a_renamed_method_takes_its_old_arguments(old):
    assert old.Basket().swell(by=2) == 3


def test_class_and_static_methods_take_their_old_arguments(old):
    class Hamper(old.Basket):
        pass

    assert Hamper.empty(slack=2) == Hamper().empty(slack=2) == Hamper(2)
    assert old.Basket.unit(many=True) == old.Basket().unit(many=True) == "eggs"


async def test_a_coroutine_function_stays_one(old):
    assert await old.fetch(n=4) == 4
    assert inspect.iscoroutinefunction(old.fetch)


def test_installing_twice_adds_one_hook():
    before = list(sys.meta_path)
    aliases.install()

    assert sys.meta_path == before


@pytest.mark.parametrize("path", [p for p in old_names.MODULES if ".rank." not in p])
def test_our_old_paths_give_todays_modules(path):
    assert importlib.import_module(path) is importlib.import_module(old_names.MODULES[path])
