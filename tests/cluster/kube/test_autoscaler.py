"""What Ray's autoscaler decides, given a manifest and the demand of replicas that wait."""

import pytest

from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.runtime.placement import groups
from tests.support.kuberay import manifest


def pods_to_launch(cluster: dict, demand: list) -> dict[str, int]:
    from ray.autoscaler._private.kuberay import autoscaling_config
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil
    from ray.core.generated.autoscaler_pb2 import GangResourceRequest
    from ray.core.generated.common_pb2 import LABEL_OPERATOR_IN

    def request(bundle, labels):
        selector = [(key, LABEL_OPERATOR_IN, [value]) for key, value in labels.items()]
        return ResourceRequestUtil.make(bundle, label_selectors=[selector])

    resource = {"metadata": {"name": "n", "namespace": "n"}, "spec": cluster}
    config = AutoscalingConfig(autoscaling_config._derive_autoscaling_config_from_ray_cr(resource))
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=config.get_node_type_configs(),
            gang_resource_requests=[GangResourceRequest(requests=map(request, *g)) for g in demand],
        )
    )
    return {launch.instance_type: launch.count for launch in reply.to_launch}


@pytest.mark.parametrize(
    ("tpu", "devices", "waiting", "pods"),
    [("v6e-16", 16, 1, 4), ("v5e-16", 16, 2, 8), ("tpu7x-16", 16, 1, 2), ("v6e-8", 2, 5, 2)],
)
def test_replicas_that_wait_get_whole_slices(tpu, devices, waiting, pods, monkeypatch):
    flags = ("--tpu", tpu, "-tp", devices, "--min-replicas", 0, "--max-replicas", 8)
    cluster = manifest("m", *flags)["spec"]["rayClusterConfig"]
    demand = []

    def placement_group(bundles, bundle_label_selector):
        demand.append((bundles, bundle_label_selector))

    monkeypatch.setattr(groups, "placement_group", placement_group)
    settings = parse_settings({"tpu": tpu, "tensor_parallel_size": devices})
    groups.AutoscalerDemand(make_parallel_config(settings)).set(waiting)
    assert pods_to_launch(cluster, []) == {"ingress": 2}
    assert pods_to_launch(cluster, demand) == {"ingress": 2, "tpu": pods}
