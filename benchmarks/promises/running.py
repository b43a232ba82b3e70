"""What the runs on real processes share."""

import shutil
import signal
import tempfile
from pathlib import Path

import uvloop

from pdcore.serving import raise_file_limit
from testing.cluster import Cluster


def run_with_cluster(work):
    """Run `await work(cluster)`. The services' logs are kept if it fails."""
    raise_file_limit()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The services must end too.
    folder = Path(tempfile.mkdtemp(prefix="pdgate-"))
    cluster = Cluster(folder)
    try:
        uvloop.run(work(cluster))
    except BaseException:
        print(f"The logs are in {folder}")
        raise
    finally:
        cluster.stop()
    shutil.rmtree(folder)
