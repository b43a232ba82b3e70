"""The routers that can be measured: pdgate, and its peers in cached environments of their own."""

import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

OURS = "pdgate"
PEERS = {
    "sglang-router": ("0.3.2", "sglang_router.launch_router"),
    "smg": ("1.13.0", "smg.launch_router"),
}
_LISTEN = "--host 127.0.0.1 --port {port}"
_METRICS = "--prometheus-host 127.0.0.1 --prometheus-port {metrics_port}"


def install(name):
    """The Python of a peer's environment, which is made on first use."""
    version, _ = PEERS[name]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "pdgate" / f"{name}-{version}"
    python, stamp = folder / "bin" / "python", folder / ".installed"
    if not stamp.exists():
        print(f"installing {name} {version} in {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-q", f"{name}=={version}"], check=True)
        stamp.touch()
    return python


def command(name):
    """How to start a router with its default settings."""
    if name == OURS:
        return f"{shlex.quote(sys.executable)} -m pdgate router {_LISTEN}"
    return f"{shlex.quote(str(install(name)))} -m {PEERS[name][1]} {_LISTEN} {_METRICS}"


def add_router_flag(parser, default=(OURS, *PEERS)):
    parser.set_defaults(default_routers=default)
    parser.add_argument(
        "--router",
        action="append",
        metavar="NAME[=COMMAND]",
        help=f"one of {', '.join([OURS, *PEERS])}, or a command with {{port}} and "
        f"{{metrics_port}} in it; may be repeated (default: {', '.join(default)})",
    )


def chosen(options):
    """The commands that `--router` names."""
    routers = {}
    for name, _, given in (
        entry.partition("=") for entry in options.router or options.default_routers
    ):
        if not (given or name == OURS or name in PEERS):
            sys.exit(f"--router {name}: give its command, as {name}=COMMAND")
        routers[name] = given or command(name)
    return routers
