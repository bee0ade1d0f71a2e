"""TPU types, finding this machine's chips, and laying a replica over them."""

import pytest
from jax.experimental.pallas import tpu as pltpu
from ray._private.accelerators import tpu as ray_tpu

from podserve.cluster.config import parallel
from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.config.tpus import SLICES, V5E, V5P, V6E, V7X, find_slice, local_slice
from podserve.cluster.runtime import environment
from podserve.protos.errors import StartError
from tests.support.tpu_interpreter import abstract_tpu


@pytest.fixture(autouse=True)
def no_local_chips(monkeypatch):
    monkeypatch.setattr(parallel, "local_slice", lambda: None)
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)


def parallel_config_of(**settings):
    return make_parallel_config(parse_settings(settings))


@pytest.mark.parametrize(
    ("name", "topology", "hosts", "chips_per_host"),
    [
        ("v5e-1", "1x1", 1, 1),
        ("v5litepod-8", "2x4", 1, 8),
        ("V6E-16", "4x4", 4, 4),
        ("v6e-256", "16x16", 64, 4),
        ("v5p-8", "2x2x1", 1, 4),
        ("v5p-16", "2x2x2", 2, 4),
        ("tpu7x-2", "1x1x1", 1, 1),
        ("tpu7x-8", "2x2x1", 1, 4),
        ("v7x-32", "2x2x4", 4, 4),
    ],
)
def test_a_type_names_its_topology_and_hosts(name, topology, hosts, chips_per_host):
    tpu = find_slice(name)
    assert (tpu.topology, tpu.hosts, tpu.chips_per_host) == (topology, hosts, chips_per_host)


def test_slices_are_what_ray_takes_them_for():
    for tpu in SLICES:
        generation = tpu.chip.ray_name
        assert tpu.ray_type == ray_tpu.infer_tpu_pod_type_from_topology(tpu.topology, generation)
        # GKE has hosts of one tpu7x chip, which Ray labels but has not in its tables.
        if tpu.name != "tpu7x-2":
            assert tpu.topology in ray_tpu.VALID_TPU_TOPOLOGY[generation]
            assert tpu.chips_per_host == ray_tpu.get_chips_per_host(tpu.topology, generation)


@pytest.mark.parametrize("chip", [V5E, V5P, V6E, V7X], ids=lambda chip: chip.name)
def test_a_device_is_what_jax_takes_it_for(chip):
    cores = chip.cores_per_device
    with abstract_tpu(chip.device_kind, cores):
        core = pltpu.get_tpu_info()
    assert chip.name.endswith(core.chip_version.value)
    assert chip.devices * cores == core.chip_version.num_physical_tensor_cores_per_chip
    assert chip.device_hbm_bytes == pytest.approx(cores * core.hbm_capacity_bytes, rel=0.03)
    assert chip.device_flops == pytest.approx(cores * core.bf16_ops_per_second, rel=0.01)
    # For v5p, JAX has 2,460 GB/s where Google publishes 2,765.
    bandwidth = 2765e9 if chip == V5P else cores * core.mem_bw_bytes_per_second
    assert chip.device_bandwidth == pytest.approx(bandwidth, rel=0.01)


def test_an_unknown_type_is_refused_with_those_of_its_generation():
    with pytest.raises(StartError, match=r"Choose from v6e-1, v6e-4, v6e-8, .*v6e-256\.$"):
        find_slice("v6e-12")
    with pytest.raises(StartError) as refusal:
        find_slice("v4-8")
    assert all(tpu.name in str(refusal.value) for tpu in SLICES)


def sysfs(folder, devices, functions=1):
    for index, (vendor, device) in enumerate([("0x8086", "0x006f"), *devices]):
        for function in range(functions):
            entry = folder / f"0000:00:{index:02x}.{function}"
            entry.mkdir()
            (entry / "vendor").write_text(vendor + "\n")
            (entry / "device").write_text(device + "\n")
    return folder


def test_a_machine_with_google_s_network_card_has_no_tpu(tmp_path):
    assert local_slice(sysfs(tmp_path, [("0x1ae0", "0x0042")])) is None


def test_local_chips_are_found_in_sysfs(tmp_path, monkeypatch):
    devices = sysfs(tmp_path, [("0x1ae0", "0x0063")] * 4)
    assert local_slice(devices).name == "v5e-4"
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-32")
    assert local_slice(devices).name == "v5e-32"


def test_a_tpu7x_chip_counts_once_for_its_two_pci_functions(tmp_path, monkeypatch):
    devices = sysfs(tmp_path, [("0x1ae0", "0x0076")] * 4, functions=2)
    assert local_slice(devices).name == "tpu7x-8"
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "tpu7x-32")
    assert local_slice(devices).name == "tpu7x-32"
    monkeypatch.setattr(environment, "local_slice", lambda: local_slice(devices))
    assert environment.local_resources() == {"TPU": 4}


def test_chips_that_cannot_be_served_are_an_error_and_not_a_fall_back(tmp_path):
    with pytest.raises(StartError, match=r"4 TPU v4 chips.*--device cpu"):
        local_slice(sysfs(tmp_path, [("0x1ae0", "0x005e")] * 4))


def test_the_device_is_the_named_slice_else_local_chips_else_the_cpu(monkeypatch):
    assert str(parallel_config_of()) == "CPU, float32"
    monkeypatch.setattr(parallel, "local_slice", lambda: find_slice("v6e-4"))
    assert str(parallel_config_of()) == "TPU v6e-4, bfloat16"
    assert str(parallel_config_of(tpu="v5e-8")) == "TPU v5e-8, bfloat16, tensor parallel size 8"
    assert parallel_config_of(device="cpu").tpu is None


@pytest.mark.parametrize(
    ("settings", "chips", "hosts", "workers", "replicas", "shards"),
    [
        ({"tpu": "v6e-16"}, 4, 4, 4, 1, 16),
        ({"tpu": "v6e-8", "tensor_parallel_size": 1}, 1, 1, 1, 8, 1),
        ({"tpu": "v6e-16", "tensor_parallel_size": 4}, 4, 1, 1, 4, 4),
        ({"tpu": "v6e-16", "pipeline_parallel_size": 4}, 4, 1, 4, 1, 4),
        ({"tpu": "v6e-8", "pipeline_parallel_size": 2}, 4, 1, 2, 1, 4),
        ({"tpu": "v6e-16", "device": "cpu"}, 4, 4, 4, 1, 4),
        ({"tpu": "tpu7x-8"}, 4, 1, 1, 1, 8),
        ({"tpu": "tpu7x-32"}, 4, 4, 4, 1, 32),
        ({"tpu": "tpu7x-32", "tensor_parallel_size": 8, "nnodes": 1}, 4, 1, 1, 4, 8),
        ({"tpu": "tpu7x-8", "tensor_parallel_size": 2}, 1, 1, 1, 4, 2),
        ({"tpu": "tpu7x-8", "tensor_parallel_size": 1}, 1, 1, 1, 4, 1),
        ({"tpu": "tpu7x-8", "pipeline_parallel_size": 3}, 1, 1, 3, 1, 2),
        ({"tensor_parallel_size": 3}, 0, 1, 1, 1, 3),
        ({"nnodes": 2}, 0, 2, 2, 1, 2),
        ({"nnodes": 4, "pipeline_parallel_size": 2, "tensor_parallel_size": 4}, 0, 2, 4, 1, 4),
    ],
)
def test_a_replica_is_laid_over_chips_and_hosts(settings, chips, hosts, workers, replicas, shards):
    parallel_config = parallel_config_of(**settings)
    assert (parallel_config.chips_per_worker, parallel_config.hosts_per_stage) == (chips, hosts)
    assert (parallel_config.workers_per_replica, parallel_config.replicas_per_slice) == (
        workers,
        replicas,
    )
    assert parallel_config.shards == shards


@pytest.mark.parametrize(
    ("tpu", "devices", "topology", "bounds"),
    [
        ("v6e-8", 1, "v6e:1x1", (1, 1, 1)),
        ("v5e-8", 2, "v5e:2x2", (2, 2, 1)),
        ("v6e-8", 8, "v6e:2x4", (2, 4, 1)),
        ("v6e-16", 16, "v6e:4x4", (2, 2, 1)),
        ("v5p-16", 1, "v5p:2x2x1", (2, 2, 1)),
        ("v7x-16", 2, "tpu7x:1x1x1", (1, 1, 1)),
        ("v7x-16", 8, "tpu7x:2x2x1", (2, 2, 1)),
        ("v7x-16", 16, "tpu7x:2x2x2", (2, 2, 1)),
    ],
)
def test_a_stage_is_compiled_for_the_smallest_slice_that_holds_it(tpu, devices, topology, bounds):
    target = parallel_config_of(tpu=tpu, tensor_parallel_size=devices).target
    assert (target.topology_name, target.chips_per_host_bounds) == (topology, bounds)
    assert parallel_config_of(tpu=tpu, device="cpu").target is None


def test_an_idle_device_is_announced():
    (notice,) = parallel_config_of(tpu="tpu7x-8", tensor_parallel_size=1).notices
    assert "one device is idle. --tensor-parallel-size 2" in notice
    assert not parallel_config_of(tpu="tpu7x-8", tensor_parallel_size=2).notices


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tpu": "v6e-16", "tensor_parallel_size": 8}, r"Use 1 or 2 or 4 or 16\."),
        ({"tpu": "v6e-4", "tensor_parallel_size": 4, "pipeline_parallel_size": 2}, "Use 1 or 2"),
        ({"tpu": "v6e-1", "pipeline_parallel_size": 2}, "a chip for each stage"),
        ({"tpu": "tpu7x-8", "pipeline_parallel_size": 8}, "a chip for each stage.*has 4"),
        (
            {"tpu": "tpu7x-32", "tensor_parallel_size": 16},
            r"32 devices.*Use 1 or 2 or 4 or 8 or 32",
        ),
        ({"tpu": "v6e-16", "nnodes": 2}, "is not the 4"),
        ({"nnodes": 3, "pipeline_parallel_size": 2}, "multiple of --pipeline-parallel-size"),
        ({"nnodes": 2, "tensor_parallel_size": 3}, "multiple of the 2 hosts"),
        ({"device": "tpu"}, "this machine has no TPU"),
        ({"kv_cache_dtype": "float32", "dtype": "bfloat16"}, "or --dtype float32"),
        ({"kv_cache_dtype": "bfloat16", "dtype": "float32", "tpu": "v6e-1"}, "on a TPU"),
    ],
)
def test_an_impossible_parallel_config_is_refused(settings, message):
    with pytest.raises(StartError, match=message):
        parallel_config_of(**settings)
