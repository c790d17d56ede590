"""What each node has to spare, and what this process has been given."""

import ray
import ray._private.accelerators
import ray._private.state

from obswire._ray import runtime


def free_resources() -> dict[str, dict[str, float]]:
    """The resources that no task or actor holds, by node id.

    Private: the public call gives only the sum over all nodes.
    """
    if runtime.is_client():  # only a process on the cluster can ask
        return dict(ray.get(ray.remote(num_cpus=0)(free_resources).remote()))
    return dict(ray._private.state.available_resources_per_node())


def accelerator_variables() -> set[str]:
    """The variables, such as CUDA_VISIBLE_DEVICES, that name what this actor has reserved.

    Private: only Ray's table of accelerators has their names.
    """
    manager_for = ray._private.accelerators.get_accelerator_manager_for_resource
    reserved = ray.get_runtime_context().get_accelerator_ids()
    return {
        manager_for(kind).get_visible_accelerator_ids_env_var()
        for kind, ids in reserved.items()
        if ids
    }
