import hashlib

import pytest
from pydantic import ValidationError

from pdcore.errors import first_problem
from router.tenants.sections import Sections
from router.tenants.table import Tenants

HASH = hashlib.sha256(b"sk-secret").hexdigest()


@pytest.mark.parametrize("written", ["sk-secret\n", f"sha256:{HASH}", f"SHA256:{HASH.upper()}"])
def test_a_key_is_given_plainly_or_as_its_hash_which_is_itself_no_key(written):
    tenants = Tenants()
    tenants.configure(Sections(tenants={"a": {"keys": ["other", written]}}).tenants, 0)

    assert tenants.with_key([b"wrong", b"sk-secret"]).name == "a"
    assert tenants.with_key([HASH.encode(), f"sha256:{HASH}".encode()]) is None


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"tenants": {"a": {"keys": ["k"], "wieght": 2}}}, "tenants.a.wieght"),
        ({"tenants": {"a": {"keys": ["k"], "weight": 0}}}, "tenants.a.weight"),
        ({"tenants": {"a": {"keys": ["k"], "weight": float("nan")}}}, "tenants.a.weight"),
        ({"tenants": {"a": {"keys": ["k"], "max_concurrent": 0}}}, "tenants.a.max_concurrent"),
        ({"tenants": {"a": {"keys": ["sha256:sk-secret"]}}}, "64 hex digits"),
        ({"tenants": {"a": {"keys": [""]}}}, "not empty"),
        ({"tenants": {"a": {}}}, "tenants.a.keys"),
        (
            {"tenants": {"a": {"keys": ["sk-secret"]}, "b": {"keys": [f"sha256:{HASH}"]}}},
            "'a' and 'b' have a key in common",
        ),
        ({"models": {"chat": {"v1": 0}}}, "above 0"),
        ({"models": {"chat": {"v1": -1}}}, "models.chat.v1"),
        ({"models": {"chat": {"best": 1}, "best": {"v1": 1}}}, "lists the alias 'best'"),
    ],
)
def test_a_mistake_is_named_without_showing_a_key(sections, words):
    with pytest.raises(ValidationError) as caught:
        Sections(**sections)

    said = ": ".join(first_problem(caught.value))
    assert words in said and "sk-secret" not in said
