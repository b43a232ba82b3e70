"""Hosts on one machine: network namespaces on a bridge, which reach nothing else."""

import contextlib
import ctypes
import os
import subprocess
from functools import partial
from multiprocessing import forkserver

import pytest

import testing.processes  # noqa: F401 - It chooses what the fork server imports.

_CLONE_NEWNET = 0x40000000


def _ip(command):
    _run(f"ip {command}")


def _run(command, script=None):
    subprocess.run(command.split(), input=script, check=True, capture_output=True, timeout=30)


def _switch_to(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def enter(name):
    with open(f"/run/netns/{name}") as file:
        _switch_to(file)


def _name(label):
    return f"pdgate-{os.getpid()}-{label}"


def _number(address):
    return address.rpartition(".")[2]


class Network:
    """The test's own thread is on the bridge, at `address`."""

    address = "10.77.0.1"

    def __init__(self, stack):
        self._stack, self._hosts = stack, 1
        self._hub = self._namespace("hub")
        _ip(f"-n {self._hub} link add bridge type bridge")
        _ip(f"-n {self._hub} address add {self.address}/24 dev bridge")
        _ip(f"-n {self._hub} link set dev bridge up")
        stack.callback(_switch_to, stack.enter_context(open("/proc/thread-self/ns/net")))  # noqa: SIM115
        enter(self._hub)

    def _namespace(self, label):
        name = _name(label)
        _ip(f"netns add {name}")
        self._stack.callback(_ip, f"netns delete {name}")
        _ip(f"-n {name} link set lo up")
        return name

    def add_host(self):
        """Its address, and a function that moves a new process there."""
        self._hosts += 1
        name, address = self._namespace(self._hosts), f"10.77.0.{self._hosts}"
        _ip(f"-n {self._hub} link add port{self._hosts} type veth peer name eth0 netns {name}")
        _ip(f"-n {self._hub} link set port{self._hosts} master bridge up")
        _ip(f"-n {name} address add {address}/24 dev eth0")
        _ip(f"-n {name} link set eth0 up")
        return address, partial(enter, name)

    def unplug(self, address):
        _ip(f"-n {self._hub} link set port{_number(address)} down")

    @contextlib.contextmanager
    def losing(self, host, others, port=None, spared_port=None):
        """Lose packets between `host` and `others` in silence, in both directions.

        With `port`, only connections to that port of `host` lose them. With `spared_port`, all
        connections but those do.
        """
        ends = [(host, other, "dport") for other in others]
        ends += [(other, host, "sport") for other in others]
        try:
            for receiver, sender, side in ends:
                match = f"tcp {side} {port}" if port else ""
                match += f"tcp {side} != {spared_port}" if spared_port else ""
                # Packets are dropped on arrival, since a drop on the way out tells the sender.
                rule = f"type filter hook input priority 0; ip saddr {sender} {match} drop;"
                self._nft(
                    receiver, f"table ip loss {{ chain from{_number(sender)} {{ {rule} }}; }}"
                )
            yield
        finally:
            for receiver in (host, *others):
                self._nft(receiver, "flush ruleset")

    def _nft(self, address, script):
        _run(f"ip netns exec {_name(_number(address))} nft -f -", f"{script}\n".encode())

    @contextlib.contextmanager
    def throttling(self, address, bytes_per_s):
        """Limit the rate of everything that is sent to a host."""
        queue = f"dev port{_number(address)} root"
        limit = f"tbf rate {int(bytes_per_s)}bps burst 8k latency 100ms"
        _run(f"tc -n {self._hub} qdisc add {queue} {limit}")
        try:
            yield
        finally:
            _run(f"tc -n {self._hub} qdisc delete {queue}")


@contextlib.contextmanager
def network():
    """Skips the test where namespaces cannot be made."""
    # Services are forked from this server, which would stay in the namespace where it started.
    forkserver.ensure_running()
    with contextlib.ExitStack() as stack:
        try:
            made = Network(stack)
        except (OSError, subprocess.CalledProcessError) as error:
            detail = getattr(error, "stderr", b"").decode().strip() or error
            pytest.skip(f"network namespaces cannot be made here: {detail}")
        yield made
