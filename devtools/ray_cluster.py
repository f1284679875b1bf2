"""A Ray cluster of two nodes on this machine, for the tests and the benchmark of `v2serve score`.

Ray asks the cloud providers' metadata addresses as it starts, so it is only ever started where loopback is the only
network.
"""

import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def run_without_network(command: list[str], **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs the command in a network namespace of its own. Models must have been downloaded."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HF_HUB_OFFLINE": "1",
            "ORT_DISABLE_TELEMETRY": "1",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",
        }
        isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        return subprocess.run([*isolated, *command], env=environment, text=True, check=False, **options)


@contextmanager
def two_nodes(cores_each: int) -> Iterator[tuple[Any, Any]]:
    """Yields the cluster, and the node that is not its head."""
    addresses = subprocess.run(["ip", "-o", "address"], capture_output=True, text=True, check=True).stdout
    if any(line.split()[1] != "lo" for line in addresses.splitlines()):
        raise RuntimeError(f"{socket.gethostname()} has a network: start Ray only through run_without_network")
    from ray.cluster_utils import Cluster

    node = {"num_cpus": cores_each, "num_gpus": 0, "object_store_memory": 300_000_000}
    # By default Ray takes a quarter of a minute to notice that a node has died.
    head = {"include_dashboard": False, "_system_config": {"health_check_period_ms": 400}}
    cluster = Cluster(initialize_head=True, head_node_args=node | head)
    try:
        second = cluster.add_node(**node)
        yield cluster, second
    finally:
        cluster.shutdown()
