"""Host names and URLs, parsed into one canonical form."""

import functools
import hashlib
import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

_MAX_URL_CHARS = 400
_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"
# The resolver would take a name that ends in a number for an address: 30000 for 0.0.117.48.
_HOST_NAME = re.compile(rf"(?!.{{254}})({_LABEL}\.)*(?![0-9]+$){_LABEL}")
_PREFIX = re.compile(r"(/[A-Za-z0-9._~-]+)*")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def parse_host(text: str) -> str:
    """A host name or IP address in lower case, without brackets. Raises ValueError."""
    host = text.strip().lower().removeprefix("[").removesuffix("]")
    try:
        if "%" not in host:
            return str(ipaddress.ip_address(host))
    except ValueError:
        if _HOST_NAME.fullmatch(host := host.removesuffix(".")):
            return host
    hint = f"; a port goes after its host, as in 127.0.0.1:{host[:5]}" if host.isdecimal() else ""
    raise ValueError(f"{text[:80]!r} is not a host name or an IP address{hint}")


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_address(host: str) -> bool:
    """Whether a result of `parse_host` is an IP address rather than a name."""
    return ":" in host or host.rpartition(".")[2].isdecimal()


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_wildcard(host: str) -> bool:
    """Whether this means "every interface", which can be listened on but not dialled."""
    return host in ("0.0.0.0", "::")


def _check_length(url: str) -> None:
    if len(url) > _MAX_URL_CHARS:
        raise ValueError(f"it may have at most {_MAX_URL_CHARS} characters")


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a service listens. Two spellings of one URL give equal endpoints."""

    host: str
    port: int
    scheme: str = "http"
    prefix: str = ""

    @classmethod
    @functools.lru_cache(maxsize=2**15)  # Every heartbeat repeats the same addresses.
    def parse(cls, text: str) -> "Endpoint":
        """Read a URL as people type it. Raises ValueError, which never repeats a password."""
        given, text = text, text.strip()
        if "@" in text:
            raise ValueError("a URL must not hold '@' or credentials; give the key separately")
        try:
            _check_length(given)  # This comes first, since `urlsplit` caches what it is given.
            parts = urlsplit(text if "://" in text else f"http://{text}")
            if parts.scheme not in _DEFAULT_PORTS:
                raise ValueError("the scheme must be http or https")
            port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
            if port == 0:
                raise ValueError("the port must be from 1 to 65535")
            prefix = parts.path.rstrip("/").removesuffix("/v1")  # Clients' base URLs end in /v1.
            if parts.query or parts.fragment or not _PREFIX.fullmatch(prefix):
                raise ValueError("only a plain path may follow the port")
            endpoint = cls(parse_host(parts.hostname or ""), port, parts.scheme, prefix)
            _check_length(endpoint.url)  # Other services parse the canonical form again.
            return endpoint
        except ValueError as problem:
            raise ValueError(f"{text[:80]!r} is not a usable URL: {problem}") from None

    @property
    def authority(self) -> str:
        return join_host_port(self.host, self.port)

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix}"

    @property
    def worker_id(self) -> str:
        """The id of the worker whose leader listens here. Every registry derives the same one."""
        return hashlib.sha256(self.url.encode()).hexdigest()[:12]

    def __str__(self) -> str:
        return self.url
