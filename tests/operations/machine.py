"""A machine for the guides: the shipped units and nginx, in a folder and on an address of its own.

systemd cannot run inside a test, so `systemctl` is a stand-in. It starts what a unit file says,
with the unit's variables, and stops it with SIGTERM.
"""

import asyncio
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

from aiohttp import web

from pdcore import VERSION
from testing.waiting import free_port, until
from tests.compat import release
from tests.operations.programs import DEPLOY, ROOT, running

UNITS = DEPLOY / "systemd"
_NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http { access_log off; %s %s }"""
_BUFFERS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def nginx(folder, site):
    """Runs nginx with its own defaults, and `site` in its `http` block."""
    folder.mkdir(exist_ok=True)
    buffers = " ".join(f"{name}_temp_path {folder / name};" for name in _BUFFERS)
    (folder / "nginx.conf").write_text(_NGINX % (buffers, site))
    return running(folder, "nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr")


def commands(heading, helm):
    """A guide's commands: those for Helm, or those for machines."""
    page = (ROOT / "docs" / "guides.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(r"^```sh\n(.*?)^```", section, re.M | re.S)
    [block] = [each for each in blocks if bool(re.search("helm|kubectl", each)) == helm]
    return block


class Machine:
    def __init__(self, root):
        self.root, self.processes = root, {}
        self.host = f"127.{random.randrange(1, 255)}.{random.randrange(255)}.2"
        self._shell_setup, self._control_port = "", free_port()
        for version, source in ("0.1.0", release.source()), (VERSION, ROOT):
            script = f'PYTHONPATH={source} exec {sys.executable} -P -m pdgate "$@"'
            self.write(f"/opt/pdgate-{version}/bin/pdgate", f"#!/bin/sh\n{script}\n").chmod(0o755)
        self.path("/opt/pdgate").symlink_to("pdgate-0.1.0")
        self.path("/var/lib/pdgate").mkdir(parents=True)

    def local(self, text):
        """The text with this machine's folders and address."""
        text = re.sub(r"/(etc|opt|var/lib|var/cache)/pdgate", rf"{self.root}\g<0>", text)
        return text.replace("127.0.0.1", self.host)

    def path(self, path):
        return Path(self.local(path))

    def write(self, path, text):
        (path := self.path(path)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def configure(self, name, **settings):
        lines = [f"PDGATE_{key.upper()}={value}\n" for key, value in settings.items()]
        self.write(f"/etc/pdgate/{name}.env", self.local("".join(lines)))

    def log(self, unit):
        return (self.root / f"{unit}.log").read_text()

    def start(self, unit):
        template, instance = unit.split("@")
        text = self.local((UNITS / f"{template}@.service").read_text()).replace("%i", instance)
        lines = re.findall(r"^Environment=(.*)", text, re.M)
        for path in re.findall(r"^EnvironmentFile=(.*)", text, re.M):
            lines += Path(path).read_text().splitlines()
        [command] = re.findall(r"^ExecStart=(.*)", text, re.M)
        variables = os.environ | dict(line.split("=", 1) for line in lines)
        with (self.root / f"{unit}.log").open("w") as log:
            self.processes[unit] = subprocess.Popen(
                command.split(), env=variables, stdout=log, stderr=log, start_new_session=True
            )

    async def stop(self, unit):
        process = self.processes[unit]
        process.terminate()
        await until(lambda: process.poll() is not None, f"{unit} to stop", 200)
        assert self.processes.pop(unit).returncode == 0, self.log(unit)

    async def _control(self, request):
        match (await request.text()).split():
            case ["restart", unit]:
                await self.stop(unit)
                self.start(unit)
            case ["enable", "--now", unit]:
                self.start(unit)
            case ["disable", "--now", unit]:
                await self.stop(unit)
            case ["rotated", count]:
                await until(lambda: self._rotations() == {int(count)}, "every service to reload")
            case unknown:
                raise AssertionError(unknown)
        return web.Response()

    def _rotations(self):
        return {self.log(unit).count("changed: cluster_token") for unit in self.processes}

    async def run(self, script):
        """Runs commands as an operator would, in a shell that keeps its functions and exports."""
        script = re.sub(r"#.*; wait$", "; systemctl rotated $((++step))", script, flags=re.M)
        # `set -e` ignores a failure on the left of &&.
        script = self.local(script).replace(" && ", "; ")
        control = f'systemctl() {{ curl -fsS 127.0.0.1:{self._control_port} -d "$*"; }}'
        shell = await asyncio.create_subprocess_exec(
            *("bash", "-euc", f"step=0\n{control}\n{self._shell_setup}\n{script}"),
            env=os.environ | {"PATH": f"{self.path('/opt/pdgate/bin')}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        try:
            printed = (await shell.communicate())[0].decode()
        finally:
            if shell.returncode is None:
                shell.kill()
        assert shell.returncode == 0, printed
        self._shell_setup += "".join(re.findall(r"^(?:export |\w+\(\) ).*\n", script, re.M))
        return printed

    @contextlib.asynccontextmanager
    async def booted(self):
        app = web.Application()
        app.router.add_post("/", self._control)
        await (runner := web.AppRunner(app, shutdown_timeout=1)).setup()
        await web.TCPSite(runner, "127.0.0.1", self._control_port).start()
        site = (DEPLOY / "nginx" / "pdgate.conf").read_text()
        site = self.local(site.replace("listen 8080", "listen 127.0.0.1:8080"))
        try:
            with nginx(self.root / "nginx", site):
                yield self
        finally:
            await runner.cleanup()
            for unit, process in self.processes.items():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait(30)
                print(f"--- {unit}\n{self.log(unit)[-2000:]}")
