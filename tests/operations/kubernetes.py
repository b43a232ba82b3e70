"""A real `kube-apiserver` on `etcd`, on loopback. No controller or kubelet runs."""

import asyncio
import contextlib
import json
import ssl

import httpx

from testing.waiting import free_port, until
from tests.operations.programs import run, running

ADMIN_TOKEN = "admin-token"


class ApiServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.certificate = folder / "certs" / "apiserver.crt"
        self.admin_config = self.kubeconfig("admin", ADMIN_TOKEN)

    @contextlib.contextmanager
    def started(self):
        folder = self.folder
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        (folder / "tokens.csv").write_text(f"{ADMIN_TOKEN},admin,1,system:masters\n")
        etcd = f"""--data-dir=etcd --unsafe-no-fsync --listen-client-urls={clients}
            --advertise-client-urls={clients} --listen-peer-urls={peers}
            --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"""
        server = f"""--etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={self.port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs
            --authorization-mode=RBAC --token-auth-file=tokens.csv
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
            --service-account-issuer=pdgate-test --disable-admission-plugins=ServiceAccount
            --service-cluster-ip-range=198.51.100.0/24 --permit-address-sharing"""
        with (
            running(folder, "etcd", *etcd.split()),
            running(folder, "kube-apiserver", *server.split()) as self._process,
        ):
            asyncio.run(until(self._is_ready, "the API server", 180))
            yield self

    def _is_ready(self):
        assert self._process.poll() is None, (self.folder / "kube-apiserver.log").read_text()[
            -3000:
        ]
        with contextlib.suppress(OSError, httpx.HTTPError):
            return self.call("GET", "/readyz")

    def call(self, method, path, body=None, content_type="application/json"):
        return httpx.request(
            method,
            f"https://127.0.0.1:{self.port}{path}",
            content=body and json.dumps(body),
            headers={"Authorization": f"Bearer {ADMIN_TOKEN}", "Content-Type": content_type},
            verify=ssl.create_default_context(cafile=self.certificate),
            trust_env=False,
            timeout=60,
        ).raise_for_status()

    def kubeconfig(self, name, token, port=None):
        cluster = {"server": f"https://127.0.0.1:{port or self.port}"}
        cluster["certificate-authority"] = str(self.certificate)
        config = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        path.chmod(0o600)
        return path

    def run(self, name, *arguments, **options):
        """kubectl or helm, as the administrator."""
        env = {"KUBECONFIG": str(self.admin_config), "KUBECACHEDIR": str(self.folder / "cache")}
        return run(name, *arguments, env=env, **options)

    def add_namespace(self, name, **labels):
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def add_pod(self, namespace, pod):
        self.call("POST", f"/api/v1/namespaces/{namespace}/pods", pod)
        self.set_status(namespace, pod)

    def set_status(self, namespace, pod):
        path = f"/api/v1/namespaces/{namespace}/pods/{pod['metadata']['name']}/status"
        self.call("PATCH", path, {"status": pod["status"]}, "application/merge-patch+json")

    def delete_pod(self, namespace, name, grace=0):
        self.call(
            "DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds={grace}"
        )


class Wire:
    """A way to the API server on which the connections that are open can be made to go dead."""

    def __init__(self, target):
        self.port, self._target, self._era, self._writers = free_port(), target, 0, []
        self.refusing = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", self.port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()

    def go_silent(self):
        self._era += 1

    async def _join(self, reader, writer):
        if not self.refusing:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            self._writers += [writer, far_writer]
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        writer.close()

    async def _copy(self, reader, writer):
        era = self._era
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if era == self._era:
                    writer.write(data)
        writer.close()
