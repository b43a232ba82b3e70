import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdcore.addresses import Endpoint, is_loopback, parse_host


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("http://node-1:8000", "node-1:8000"),
        ("http://node-1:8000", " HTTP://Node-1.:8000// "),
        ("http://node-1:80", "node-1"),
        ("https://node-1:443/base", "https://node-1/base/"),
        ("http://[::1]:8000", "[0:0:0:0:0:0:0:1]:8000/"),
    ],
)
def test_spellings_of_one_url_are_one_worker(clean, typed):
    assert Endpoint.parse(typed).url == clean
    assert Endpoint.parse(typed).worker_id == Endpoint.parse(clean).worker_id


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ftp://a",
        "a:0",
        "a:65536",
        "a:b",
        "a b:1",
        "::1:80",
        "a/x?y=1",
        "a/x#y",
        "a/x y",
        "é:1",
        "a..b:1",
        "a/" + "x" * 395,  # over the limit only once it has its scheme and port
        "30000",
        "10.0.1:80",
        "10.0.0.256:80",
        "a" * 64 + ".b:1",
    ],
)
def test_an_unusable_url_is_refused(text):
    with pytest.raises(ValueError, match="not a usable URL"):
        Endpoint.parse(text)


def test_a_port_alone_is_told_what_it_lacks():
    with pytest.raises(ValueError, match=r"as in 127\.0\.0\.1:30000"):
        Endpoint.parse("30000")


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(ValueError, match="credentials") as refusal:
        Endpoint.parse("http://me:hunter2@node:80")
    assert "hunter2" not in str(refusal.value)


@given(st.text() | st.text("htps:/[]ab.10%-\r\n ", max_size=24))
def test_any_text_is_refused_or_gives_a_url_that_is_safe_and_stable(text):
    try:
        endpoint = Endpoint.parse(text)
    except ValueError:
        return
    assert Endpoint.parse(endpoint.url) == endpoint
    assert endpoint.url.isascii() and endpoint.url.isprintable() and " " not in endpoint.url


@given(st.ip_addresses(), st.integers(1, 65535))
def test_every_ip_address_survives_a_round_trip(address, port):
    endpoint = Endpoint(parse_host(address.exploded.upper()), port)
    assert Endpoint.parse(endpoint.url) == endpoint and endpoint.host == str(address)


def test_loopback_is_known_in_every_form():
    assert all(map(is_loopback, ["localhost", "127.3.2.1", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(is_loopback, ["", "0.0.0.0", "10.0.0.1", "localhost.example.com"]))


def test_a_clients_base_url_names_the_same_service():
    assert Endpoint.parse("http://a:1/llm/v1/") == Endpoint.parse("a:1/llm")
