"""A Ray on loopback with nothing on it. It prints its address, and then obeys a line at a time.

A line of JSON adds a node with those resources, and gives its id. An empty one gives the replicas.
`reserve` takes a core with a placement group, and `release` gives it back.
"""

import json
import sys

from endstop.cluster.local_ray import local_ray


def add_node(address, resources):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    options = RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        num_cpus=resources.pop("CPU", 0),
        resources=resources | {"TPU": 0},
        object_store_memory=2**27,
        include_log_monitor=False,
    )
    return Node(options, head=False, shutdown_at_exit=False, spawn_reaper=False).node_id


if __name__ == "__main__":
    with local_ray(cores=2) as address:
        import ray
        from ray import serve
        from ray._private import utils

        ray._private.worker._worker_logs_enabled = False
        utils.get_dashboard_dependency_error = ImportError
        print(address, flush=True)
        for line in sys.stdin:
            if line == "reserve\n":
                group = ray.util.placement_group([{"CPU": 1}])
                answer = group.wait(60)
            elif line == "release\n":
                answer = ray.util.remove_placement_group(group)
            elif line.strip():
                answer = add_node(address, json.loads(line))
            else:
                applications = serve.status().applications.values()
                deployments = [each for app in applications for each in app.deployments.items()]
                answer = {name: its.replica_states for name, its in deployments}
            print(json.dumps(answer), flush=True)
