"""Which processes the memory meter counts for a model."""

import subprocess

from support.servers import wait_until
from v2serve.server.models.memory_use import MemoryMeter


def test_a_forker_that_has_outlived_its_fork_server_is_counted_with_its_workers():
    leaves_an_orphan = "exec 3<&0; (cat <&3; true) & echo $!"
    with subprocess.Popen(["sh", "-c", leaves_an_orphan], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        orphan = int(parent.stdout.readline())
        parent.wait()
        wait_until(lambda: len(MemoryMeter().measure([], [[orphan]]).models[0].processes) == 2, 5)
