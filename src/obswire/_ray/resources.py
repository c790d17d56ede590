"""What each node has to spare."""

import ray
import ray._private.state

from obswire._ray import runtime


def free_resources() -> dict[str, dict[str, float]]:
    """The resources that no task or actor holds, by node id.

    Private: the public call gives only the sum over all nodes.
    """
    if runtime.is_client():  # only a process on the cluster can ask
        return dict(ray.get(ray.remote(num_cpus=0)(free_resources).remote()))
    return dict(ray._private.state.available_resources_per_node())
