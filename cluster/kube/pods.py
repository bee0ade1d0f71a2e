"""The pods of a Ray cluster: a head and ingress pods on on-demand CPU nodes, and the TPU hosts.

Only ingress pods offer Ray any CPUs, and an ingress replica asks for one. That keeps the ingress,
and the scheduler that it starts, off the head and off the slices.
"""

from importlib import metadata
from typing import Any

from ..config.settings import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE
from ..runtime.environment import SERVE_VARIABLES
from ..runtime.placement.node_info import TPU_TYPE
from .config import ManifestConfig

Json = dict[str, Any]

# The user of deploy/Dockerfile.
_USER = 1000
_RAY_AGENT_PORT = 52365
# KubeRay gives the head's Service these only if the head declares no port at all, and it reaches
# Serve through the one named dashboard.
_HEAD_PORTS = {"gcs-server": 6379, "dashboard": 8265}
# The notice that a spot node gives its pods.
_SPOT_SECONDS = 15
_JOB_DRAIN_SECONDS = 30
# The supervisor has waited for --scale-down-delay already. This only bridges a replica's rebuild.
_IDLE_SLICE_SECONDS = 60
# CPUs and GiB for each chip. They fit the leanest machine type of each generation, with room left
# for Kubernetes and its daemons.
_SHARE_OF_HOST = {"v5e": (20, 36), "v5p": (40, 90), "v6e": (20, 136), "tpu7x": (44, 190)}
# podserve passes nothing large through Ray, which would otherwise set aside 30% of a pod.
_RAY_START = {"object-store-memory": str(2**30)}
_NO_CPUS = _RAY_START | {"num-cpus": "0"}
_SPOT = "cloud.google.com/gke-spot"
_ACCELERATOR = "cloud.google.com/gke-tpu-accelerator"


def service_cluster(config: ManifestConfig, serve_digest: str) -> Json:
    drain_seconds = config.settings.shutdown_timeout
    head = _ray_pod(config, "head", _resources(2, 8), drain_seconds)
    _keep_on_demand(head)
    _open_to_clients(head, config)
    _container(head)["ports"] += [
        {"name": name, "containerPort": port} for name, port in _HEAD_PORTS.items()
    ]
    # KubeRay changes a live cluster in place if only the Serve config differs. This makes every
    # change a change of the cluster, which gets new workers and a new ingress together.
    head["metadata"]["annotations"]["podserve/serve-config-digest"] = serve_digest
    # A change of a worker group's replicas alone is one that KubeRay ignores.
    head["metadata"]["annotations"]["podserve/slices"] = str(config.slice_count)
    # Streams need the head while the other pods drain.
    _container(head)["lifecycle"] = _before_stop(f"sleep {drain_seconds}")

    tpu = _tpu_group(config, drain_seconds)
    _keep_out_of_service(tpu["template"])
    # Serve may build the application on any node, and the build refuses to go without a key.
    _give_api_key(tpu["template"], config)
    ingress = _ingress_group(config)
    cluster = _cluster(head, [ingress, tpu])
    if config.settings.autoscales:
        _add_autoscaler(cluster, ingress, tpu, config)
    if config.redis_address:
        cluster["gcsFaultToleranceOptions"] = {
            "redisAddress": config.redis_address,
            "redisPassword": _from_secret(config, "redis-password", optional=True),
        }
    return cluster


def job_cluster(config: ManifestConfig) -> Json:
    """The job runs on the head and ends with it, so its scheduler may as well be there too."""
    head = _ray_pod(config, "head", _resources(6, 16), _JOB_DRAIN_SECONDS)
    _keep_on_demand(head)
    return _cluster(head, [_tpu_group(config, _JOB_DRAIN_SECONDS)])


def job_submitter(config: ManifestConfig) -> Json:
    """The pod that submits the job and follows its log. KubeRay supplies the command."""
    pod = _pod(config, "submitter", _resources(1, 1))
    pod["spec"]["restartPolicy"] = "Never"
    _keep_on_demand(pod)
    # KubeRay retries a job whose submitter fails, but gives up for good after 300 s without a
    # head. A submitter would wait longer than that, so this ends each of its attempts in 40 s.
    check = 'wget -q -t 1 -T 8 -O /dev/null "http://$RAY_DASHBOARD_ADDRESS/api/gcs_healthz"'
    _container(pod)["livenessProbe"] = {
        "exec": {"command": ["bash", "-c", check]},
        "periodSeconds": 10,
        "timeoutSeconds": 10,
        "failureThreshold": 4,
    }
    pod["spec"]["terminationGracePeriodSeconds"] = 1
    return pod


def _cluster(head: Json, workers: list[Json]) -> Json:
    return {
        "rayVersion": metadata.version("ray"),
        "authOptions": {"mode": "token"},
        "headGroupSpec": {"rayStartParams": _NO_CPUS, "template": head},
        "workerGroupSpecs": workers,
    }


def _add_autoscaler(cluster: Json, ingress: Json, tpu: Json, config: ManifestConfig) -> None:
    """Ray's autoscaler adds a slice for a replica that waits, and removes one that none holds."""
    cluster["enableInTreeAutoscaling"] = True
    cluster["autoscalerOptions"] = {
        # The first version takes no notice of the labels that a placement group asks for.
        "version": "v2",
        "idleTimeoutSeconds": _IDLE_SLICE_SECONDS,
        "securityContext": _container_security(),
    }
    # An ingress pod looks idle to Ray whenever its Serve replica restarts.
    ingress["minReplicas"] = ingress["replicas"]
    tpu["replicas"] = tpu["minReplicas"] = config.min_slice_count
    # A host finds this label itself, but the autoscaler must know it before there is any host.
    tpu["labels"] = {TPU_TYPE: config.tpu.ray_type}


def _group(name: str, replicas: int, hosts: int, ray_start: Json, pod: Json) -> Json:
    return {
        "groupName": name,
        "replicas": replicas,
        "minReplicas": 0,
        "maxReplicas": replicas,
        "numOfHosts": hosts,
        "rayStartParams": ray_start,
        "template": pod,
    }


def _ingress_group(config: ManifestConfig) -> Json:
    drain_seconds = config.settings.shutdown_timeout
    pod = _ray_pod(config, "ingress", _resources(4, 12), drain_seconds)
    _keep_on_demand(pod)
    _open_to_clients(pod, config)
    pod["spec"]["topologySpreadConstraints"] = [
        {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": pod["metadata"]["labels"]},
        }
    ]
    # Serve's proxy answers once it has an ingress, which is after warm-up. podserve's own /health
    # would also take /metrics and the 503s away from clients while a replica is rebuilt.
    _container(pod)["readinessProbe"] = _probe("/-/healthz", config.settings.port)
    _container(pod)["lifecycle"] = _drain(drain_seconds)
    return _group("ingress", config.ingress_replicas, 1, _RAY_START, pod)


def _tpu_group(config: ManifestConfig, drain_seconds: int) -> Json:
    tpu, chips = config.tpu, config.tpu.chips_per_host
    cpus, gibibytes = _SHARE_OF_HOST[tpu.chip.name]
    resources = _resources(cpus * chips, gibibytes * chips, {"google.com/tpu": str(chips)})
    drain_seconds = _SPOT_SECONDS if config.spot else drain_seconds
    pod = _ray_pod(config, "tpu", resources, drain_seconds)
    # GKE's webhook replaces a TPU pod's affinity, so only a selector can place it.
    selector = {
        _ACCELERATOR: tpu.chip.gke_accelerator,
        "cloud.google.com/gke-tpu-topology": tpu.topology,
    }
    taints = ["google.com/tpu"]
    if config.spot:
        selector[_SPOT] = "true"
        taints.append(_SPOT)
    pod["spec"]["nodeSelector"] = selector
    pod["spec"]["tolerations"] = [
        {"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints
    ]
    _container(pod)["lifecycle"] = _drain(drain_seconds)
    return _group("tpu", config.slice_count, tpu.hosts, _NO_CPUS, pod)


def _pod(config: ManifestConfig, role: str, resources: Json) -> Json:
    container = {
        "name": role,
        "image": config.image,
        "resources": resources,
        "securityContext": _container_security(),
    }
    spec: Json = {
        "containers": [container],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    if config.service_account:
        spec["serviceAccountName"] = config.service_account
    labels = {"app.kubernetes.io/instance": config.name, "app.kubernetes.io/component": role}
    return {"metadata": {"labels": labels}, "spec": spec}


def _container_security() -> Json:
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def _ray_pod(config: ManifestConfig, role: str, resources: Json, drain_seconds: int) -> Json:
    pod = _pod(config, role, resources)
    plain = {"HF_HOME": config.cache_path, "RAY_USAGE_STATS_ENABLED": "0"}
    plain |= SERVE_VARIABLES
    _container(pod)["env"] = [
        *({"name": name, "value": value} for name, value in plain.items()),
        {"name": "HF_TOKEN"} | _from_secret(config, "hf-token", optional=True),
    ]
    _container(pod)["volumeMounts"] = [
        {"name": "shared-mem", "mountPath": "/dev/shm"},
        {"name": "model-cache", "mountPath": config.cache_path},
    ]
    claim = config.cache_claim
    cache = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    pod["spec"]["volumes"] = [
        {"name": "shared-mem", "emptyDir": {"medium": "Memory", "sizeLimit": "4Gi"}},
        {"name": "model-cache"} | cache,
    ]
    if claim:
        # GKE mounts a claim on a bucket only with this, and other claims are not affected.
        pod["metadata"]["annotations"] = {"gke-gcsfuse/volumes": "true"}
    pod["spec"]["terminationGracePeriodSeconds"] = drain_seconds + 10
    return pod


def _container(pod: Json) -> Json:
    return pod["spec"]["containers"][0]


def _keep_on_demand(pod: Json) -> None:
    unwanted = (_SPOT, "cloud.google.com/gke-preemptible", _ACCELERATOR)
    term = {"matchExpressions": [{"key": key, "operator": "DoesNotExist"} for key in unwanted]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    pod["spec"]["affinity"] = {"nodeAffinity": required}
    annotations = pod["metadata"].setdefault("annotations", {})
    annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "false"


def _open_to_clients(pod: Json, config: ManifestConfig) -> None:
    """The head runs a proxy too, and KubeRay takes the Service's port from it."""
    _container(pod)["ports"] = [{"name": "serve", "containerPort": config.settings.port}]
    _give_api_key(pod, config)


def _give_api_key(pod: Json, config: ManifestConfig) -> None:
    key = _from_secret(config, "api-key", optional=config.settings.allow_unauthenticated)
    _container(pod)["env"].append({"name": API_KEY_VARIABLE} | key)
    if config.settings.enable_admin_api:
        key = _from_secret(config, "admin-key", optional=False)
        _container(pod)["env"].append({"name": ADMIN_KEY_VARIABLE} | key)


def _keep_out_of_service(pod: Json) -> None:
    """KubeRay's Service takes every worker pod that is Ready, and its selector cannot be changed.

    Its default probe would keep this pod out by failing for ever, for want of a Serve proxy.
    Here the probe reports on Ray alone, and a gate that nobody opens keeps the pod out.
    """
    _container(pod)["readinessProbe"] = _probe("/api/healthz", _RAY_AGENT_PORT)
    pod["spec"]["readinessGates"] = [{"conditionType": "podserve/takes-clients"}]


def _probe(path: str, port: int) -> Json:
    return {"httpGet": {"path": path, "port": port}, "periodSeconds": 2, "timeoutSeconds": 2}


def _drain(seconds: int) -> Json:
    """Ray moves work off a draining node, and stops the node once it is idle."""
    return _before_stop(
        "timeout 30 ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION "
        f"--reason-message stopping --deadline-remaining-seconds {seconds} && "
        f"while wget -q -T 5 -O /dev/null http://localhost:{_RAY_AGENT_PORT}/api/healthz; "
        "do sleep 1; done"
    )


def _before_stop(script: str) -> Json:
    return {"preStop": {"exec": {"command": ["bash", "-c", script]}}}


def _resources(cpus: int, gibibytes: int, chips: Json | None = None) -> Json:
    """No limit on CPU: throttling would stall every stream at once."""
    limits = {"memory": f"{gibibytes}Gi"} | (chips or {})
    return {"requests": {"cpu": str(cpus)} | limits, "limits": limits}


def _from_secret(config: ManifestConfig, key: str, optional: bool) -> Json:
    reference = {"name": config.secret, "key": key, "optional": optional}
    return {"valueFrom": {"secretKeyRef": reference}}
