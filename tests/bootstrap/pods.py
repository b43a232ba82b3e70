"""Pods as the Kubernetes API gives them."""

from bootstrap.discovery.pods import LWS


def pod(name, ip=None, role="decode", ready=True, phase="Running", annotations=None, **labels):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": ({"role": role} if role else {}) | labels,
            "annotations": annotations or {},
        },
        "spec": {"containers": [{"name": "engine", "image": "engine"}]},
        "status": {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}]}
        | ({"podIP": ip, "podIPs": [{"ip": ip}]} if ip else {}),
    }


def member(name, group, index, ip, size=2, **fields):
    """A pod of a LeaderWorkerSet, named and labelled as its controller would."""
    labels = {"name": name, "group-index": group, "group-key": f"key{group}", "worker-index": index}
    return pod(
        f"{name}-{group}" + (f"-{index}" if index else ""),
        ip,
        annotations={f"{LWS}size": str(size)},
        **{LWS + key: str(value) for key, value in labels.items()},
        **fields,
    )
