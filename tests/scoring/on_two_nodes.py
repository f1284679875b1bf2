"""The checks that need a real Ray cluster. `test_ray.py` runs this file where loopback is the only network."""

import subprocess
import sys
from pathlib import Path

import ray
from models.unreliable_doubler import CRASHES, RAISES

from devtools.ray_cluster import two_nodes
from support.scoring import DOUBLER, assert_doubled, command, parts, results, score, write_numbers
from support.servers import wait_until
from v2serve.scoring import Scorer


def a_users_own_map_batches(cluster):
    ray.init(cluster.address)
    scored = ray.data.from_items([{"n": n} for n in (1, CRASHES, 3)]).map_batches(
        Scorer,
        fn_constructor_args=[DOUBLER],
        fn_constructor_kwargs={"parameters": {"offset": 1}},
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    rows = sorted(scored.take_all(), key=lambda row: row["n"])
    assert [row["double"] for row in rows] == [None, 3, 7] and "SIGKILL" in rows[0]["error"], rows
    ray.shutdown()


def a_node_dies_and_a_later_run_goes_on(cluster, node, folder):
    numbers, out = list(range(2000)), folder / "out"
    numbers[10], numbers[-1] = RAISES, "bad"
    table = write_numbers(folder / "t.csv", numbers)
    arguments = [DOUBLER, table, "--out", out, "-p", "seconds_per_row=0.005", "--ray", cluster.address]
    with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_until(lambda: run.poll() is not None or (parts(out) and len(results(out)) > 100), 300)
            cluster.remove_node(node, allow_graceful=False)
            log = run.communicate(timeout=300)[1]
        finally:
            run.kill()
    assert run.returncode == 3 and "Ray lost a worker" in log, log
    assert_doubled(results(out), numbers, [10, 1999])

    parts(out)[-1].unlink()
    done = score(*arguments)
    assert done.returncode == 3 and "1,998 scored, 2 failed" in done.stdout and "earlier run" in done.stdout, done
    assert_doubled(results(out), numbers, [10, 1999])


if __name__ == "__main__":
    with two_nodes(cores_each=1) as (cluster, node):
        a_users_own_map_batches(cluster)
        a_node_dies_and_a_later_run_goes_on(cluster, node, Path(sys.argv[1]))
