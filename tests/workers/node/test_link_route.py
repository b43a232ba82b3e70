"""A decode that is refused a link learns why, whichever of the worker's ports it dialled."""

import pytest
from pydantic import SecretStr

from pdcore.serving import listen, serving
from workers.handoff import protocol
from workers.node.app import leader_apps
from workers.node.leader import Leader
from workers.node.network.wire import Wire
from workers.settings import WorkerSettings


@pytest.mark.parametrize("mode", ["prefill", "auto"])
async def test_a_wrong_cluster_token_is_named(mode):
    settings = WorkerSettings(model_path="toy", disaggregation_mode=mode, cluster_token="right")
    main, bootstrap, _ = leader_apps(Leader(settings))
    listener = listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/link?version={protocol.VERSION}"

    async with serving(bootstrap if mode == "prefill" else main, listener):
        reason = await Wire().dial(url, SecretStr("wrong"), 60, print)

    assert reason.startswith("refused with 401") and "--cluster-token" in reason
