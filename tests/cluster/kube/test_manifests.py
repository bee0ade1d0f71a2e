import functools
import json
import subprocess
import sys

import jsonschema
import pytest
import yaml

from podserve.cluster.batch import run
from podserve.cluster.batch.options import BatchOptions
from podserve.cluster.cli.main import main
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.config.tpus import SLICES
from tests.support.kuberay import container_of, groups_of, manifest, manifest_text, read_crd

JOB = ("--kind", "job", "-i", "gs://b/in.jsonl", "-o", "gs://b/out.jsonl")
EVERY_OPTION = (
    *("--spot", "--service-account", "reader", "--cache-claim", "models"),
    *("--name", "chat", "--namespace", "prod", "--secret", "keys"),
)
# As GKE lists them: chips in the name, topology, hosts, chips on a host.
FLAT = [
    (1, "1x1", 1, 1),
    (4, "2x2", 1, 4),
    (8, "2x4", 1, 8),
    (16, "4x4", 4, 4),
    (32, "4x8", 8, 4),
    (64, "8x8", 16, 4),
    (128, "8x16", 32, 4),
    (256, "16x16", 64, 4),
]
CUBIC = [(8, "2x2x1", 1, 4), (16, "2x2x2", 2, 4), (32, "2x2x4", 4, 4), (128, "4x4x4", 16, 4)]
# The label, the shapes, and a machine's CPUs and GB by its chips.
GKE = {
    "v5e": ("tpu-v5-lite-podslice", FLAT, {1: (24, 48), 4: (112, 192), 8: (224, 384)}),
    "v6e": ("tpu-v6e-slice", FLAT, {1: (44, 176), 4: (180, 720), 8: (180, 1440)}),
    "v5p": ("tpu-v5p-slice", CUBIC, {4: (208, 448)}),
    "tpu7x": ("tpu7x", CUBIC, {4: (224, 960)}),
}


def strict(schema):
    """An API server drops or refuses a field that the schema does not name."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    inner = (schema.get("items"), schema.get("additionalProperties"))
    for each in (*schema.get("properties", {}).values(), *inner):
        if isinstance(each, dict):
            strict(each)
    return schema


@functools.cache
def validator(kind):
    versions = read_crd(f"{kind.lower()}s")["spec"]["versions"]
    (schema,) = [each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == "v1"]
    return jsonschema.Draft4Validator(strict(schema))


def serve_config(resource):
    return yaml.safe_load(resource["spec"]["serveConfigV2"])


def batch_call(entrypoint, monkeypatch, own_arguments=2):
    """What `podserve batch` is given, after Kubernetes' expansion and a real shell."""
    assert "$(" not in entrypoint and "$$" not in entrypoint
    script = f'podserve() {{ printf "%s\\0" "$@"; }}; {entrypoint} ;'
    words = subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]
    given = []
    monkeypatch.setattr(
        run.BatchRun, "__init__", lambda _, *names: given.extend(names[:own_arguments])
    )
    monkeypatch.setattr(run.BatchRun, "complete", lambda _, settings, __: given.append(settings))
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return given


@pytest.mark.parametrize("tpu", [each.name for each in SLICES])
def test_every_shape_passes_kuberays_strict_schemas(tpu):
    for words in ((*EVERY_OPTION, "--redis-address", "redis:6379"), JOB):
        resource = manifest("a/model", "--tpu", tpu, "--replicas", 2, *words)
        validator(resource["kind"]).validate(resource)


def test_autoscaling_passes_the_schema_and_moves_tpu_slices_alone():
    resource = manifest("m", "--tpu=v6e-8", "-tp", 2, "--min-replicas", 5, "--max-replicas", 13)
    validator("RayService").validate(resource)
    assert resource["spec"]["rayClusterConfig"]["enableInTreeAutoscaling"]
    groups, keys = groups_of(resource), ("minReplicas", "replicas", "maxReplicas")
    assert [groups["tpu"][key] for key in keys] == [2, 2, 4]
    # Enough for the 128 sequences of each of 13 replicas.
    assert [groups["ingress"][key] for key in keys] == [4, 4, 4]
    assert parse_settings(serve_config(resource)["applications"][0]["args"]).replica_range == (
        5,
        13,
    )


def test_a_job_runs_the_most_replicas_from_its_start(monkeypatch, capsys):
    job = manifest("m", "--tpu", "v6e-8", "--min-replicas", 0, "--max-replicas", 3, *JOB)
    assert "A job does not scale" in capsys.readouterr().err
    *_, settings = batch_call(job["spec"]["entrypoint"], monkeypatch)
    assert (groups_of(job)["tpu"]["replicas"], settings.replicas) == (3, 3)
    assert "enableInTreeAutoscaling" not in job["spec"]["rayClusterSpec"]


def test_the_strict_schemas_refuse_a_misspelt_field():
    resource = manifest("a/model", "--tpu", "v6e-8")
    container_of(groups_of(resource)["tpu"])["volumeMount"] = []
    with pytest.raises(jsonschema.ValidationError, match="volumeMount"):
        validator("RayService").validate(resource)


@pytest.mark.parametrize("generation", GKE)
def test_each_shape_asks_for_whole_hosts_of_its_slice_and_fits_them(generation):
    label, shapes, machines = GKE[generation]
    for size, topology, hosts, chips in shapes:
        group = groups_of(manifest("m", "--tpu", f"{generation}-{size}", "--replicas", 3))["tpu"]
        assert (group["replicas"], group["numOfHosts"]) == (3, hosts)
        assert group["template"]["spec"]["nodeSelector"] == {
            "cloud.google.com/gke-tpu-accelerator": label,
            "cloud.google.com/gke-tpu-topology": topology,
        }
        requests, limits = (container_of(group)["resources"][key] for key in ("requests", "limits"))
        assert requests["google.com/tpu"] == limits["google.com/tpu"] == str(chips)
        cpus, memory = machines[chips]
        assert int(requests["cpu"]) <= 0.9 * cpus
        assert 0.5 * memory < int(requests["memory"].removesuffix("Gi")) < 0.82 * memory


@pytest.mark.parametrize(
    ("words", "slices"),
    [
        ("--tpu v6e-8 --tensor-parallel-size 1 --replicas 8", 1),
        ("--tpu v6e-8 --tensor-parallel-size 4 --replicas 5", 3),
        ("--tpu v6e-16 --pipeline-parallel-size 4 --replicas 2", 2),
        ("--tpu v6e-16 --replicas auto --slices 5", 5),
    ],
)
def test_replicas_that_split_a_host_share_slices(words, slices):
    assert groups_of(manifest("m", *words.split()))["tpu"]["replicas"] == slices


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
def test_the_serve_config_passes_rays_schema_and_holds_the_flags():
    from ray.serve.schema import ServeDeploySchema

    flags = "--tpu V5litepod-8 --max-model-len 8K --no-enable-prefix-caching --port 9000"
    resource = manifest("a/model", *flags.split(), "--served-model-name", "y", "1e3")
    config = serve_config(resource)
    parsed = ServeDeploySchema.model_validate(config)
    # Ray ignores a field that it does not know.
    assert json.loads(parsed.model_dump_json(exclude_unset=True)) == config
    settings = parse_settings(parsed.applications[0].args)
    assert (settings.model, settings.tpu, settings.max_model_len) == ("a/model", "v5e-8", 8192)
    assert (settings.enable_prefix_caching, settings.ingress_replicas) == (False, 2)
    # Go would read these two as a truth value and a number.
    assert '- "y"' in resource["spec"]["serveConfigV2"]
    assert '- "1e3"' in resource["spec"]["serveConfigV2"]
    ingress = container_of(groups_of(resource)["ingress"])
    assert ingress["readinessProbe"]["httpGet"]["port"] == parsed.http_options.port == 9000


def test_only_tpu_pods_are_on_spot_nodes_and_they_take_no_clients():
    resource = manifest("m", "--tpu", "v6e-16", "--spot", "--ingress-replicas", 3)
    groups = groups_of(resource)
    tpu = groups.pop("tpu")["template"]["spec"]
    assert tpu["nodeSelector"]["cloud.google.com/gke-spot"] == "true"
    assert tpu["readinessGates"] and "ports" not in tpu["containers"][0]
    assert resource["spec"]["excludeHeadPodFromServeSvc"]
    assert groups["ingress"]["replicas"] == 3
    for group in groups.values():
        required = group["template"]["spec"]["affinity"]["nodeAffinity"]
        (term,) = required["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        absent = {
            rule["key"] for rule in term["matchExpressions"] if rule["operator"] == "DoesNotExist"
        }
        assert {"cloud.google.com/gke-spot", "cloud.google.com/gke-tpu-accelerator"} <= absent


@pytest.mark.parametrize("kind", [(), JOB])
def test_every_pod_gets_the_account_the_cache_and_the_secret(kind):
    resource = manifest("m", "--tpu", "v6e-8", "--download-dir", "/data", *EVERY_OPTION, *kind)
    assert resource["metadata"] == {"name": "chat", "namespace": "prod"}
    for group in groups_of(resource).values():
        pod, container = group["template"]["spec"], container_of(group)
        env = {each["name"]: each for each in container["env"]}
        mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
        volumes = {each["name"]: each for each in pod["volumes"]}
        assert pod["serviceAccountName"] == "reader" and pod["securityContext"]["runAsNonRoot"]
        assert volumes[mounts["/data"]]["persistentVolumeClaim"] == {"claimName": "models"}
        assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"
        assert env["HF_HOME"]["value"] == "/data"
        assert env["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "keys"


def test_any_change_of_model_or_flag_makes_kuberay_build_a_new_cluster():
    changes = (["m"], ["other"], ["m", "--max-model-len", 99], ["m", "--revision", "r"], ["m"])
    specs = [manifest(*words, "--tpu", "v6e-8")["spec"]["rayClusterConfig"] for words in changes]
    assert len({json.dumps(spec) for spec in specs}) == 4


def test_users_text_stays_text(tmp_path, monkeypatch):
    odd = "a b'c\"d $(id) $HOME $$ `id` ; #: {x} \\ é"
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages }} $(X)\r\n  - kind: Pod\r\n", encoding="utf-16")
    flags = (
        *("--tpu", "v6e-8", "--served-model-name", odd, "two", "--served-model-name=-dash"),
        *("--chat-template", template, "--no-async-scheduling", "--step-timeout", "1e-5"),
        *("--override-generation-config", '{"temperature": 0.5}'),
    )
    expected = {
        "model": f"gs://{odd}",
        "tpu": "v6e-8",
        "served_model_name": [odd, "two", "-dash"],
        "chat_template": "{{ messages }} $(X)\n  - kind: Pod\n",
        "async_scheduling": False,
        "step_timeout": 1e-5,
        "override_generation_config": {"temperature": 0.5},
    }
    (application,) = serve_config(manifest(f"gs://{odd}", *flags))["applications"]
    assert application["args"] == expected | {"device": "tpu", "ingress_replicas": 2}

    files = (f"gs://in/{odd}", f"gs://out/{odd}")
    job = manifest(f"gs://{odd}", *flags, "--kind", "job", "-i", files[0], "-o", files[1])
    source, target, settings = batch_call(job["spec"]["entrypoint"], monkeypatch)
    assert ((source, target), settings.given()) == (([files[0]], files[1]), expected)
    assert job["spec"]["backoffLimit"] > 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "needs --tpu. Choose from v5e-1,"),
        ("--tpu v6e-12", "Choose from v6e-1, v6e-4, v6e-8, v6e-16,"),
        ("--tpu v6e-16 -tp 8", "--tensor-parallel-size 8"),
        ("--tpu v6e-8 --api-key hunter2", "Secret"),
        ("--tpu v6e-8 --enable-admin-api --admin-key hunter2", "admin-key of the Secret"),
        ("--tpu v6e-8 --redis-address redis://:hunter2@redis:6379", "redis-password"),
        (f"--tpu v6e-8 --name {'n' * 48}", "at most 47"),
        ("--tpu v6e-8 --name Llama_3", "lower-case"),
        ("--tpu v6e-8 --service-account me@project.iam", "Kubernetes service account"),
        ("--tpu v6e-8 --image $(IMAGE)", "--image"),
        ("--tpu v6e-8 --ingress-replicas 1", "2 or more"),
        ("--tpu v6e-8 --host 127.0.0.1", "0.0.0.0"),
        ("--tpu v6e-8 --port 8080", "Ray's own"),
        ("--tpu v6e-8 --ray-address auto", "--ray-address"),
        ("--tpu v6e-8 --download-dir models", "absolute"),
        ("--tpu v6e-8 --slices 2", "--replicas auto"),
        ("--tpu v6e-16 -tp 4 --max-replicas 8", "takes 4 of the 16 chips"),
        ("--tpu v6e-8 --kind job -i gs://b/in", "both -i and -o"),
        ("--tpu v6e-8 -i gs://b/in -o gs://b/out", "takes neither"),
        ("--tpu v6e-8 --retry-errors", "other flags"),
        ("--tpu v6e-8 --kind job -i gs://b/x -o gs://b/x", "is the input"),
        (f"--tpu v6e-8 {' '.join(JOB)} --redis-address r:1", "for a service"),
        (f"--tpu v6e-8 {' '.join(JOB)} --port 9000", "for a service"),
        (f"--tpu v6e-8 {' '.join(JOB)} --allow-unauthenticated", "for a service"),
        (f"--tpu v6e-8 {' '.join(JOB)} --allowed-origins *", "for a service"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(words, cause, capsys):
    with pytest.raises(SystemExit, match="1"):
        manifest_text("m", *words.split())
    said = capsys.readouterr().err
    assert cause in said and "hunter2" not in said


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "needs MODEL"),
        ("/home/me/model", "/home/me/model is a path that the pods do not have"),
        ("./model", "./model is a path"),
        ("~/model", "~/model is a path"),
        ("file:///home/me/model", "is a path"),
        ("checkpoints/run/final", "is a path"),
        ("models/mine", "models/mine is a path"),
        ("/cache/model", "--cache-claim"),
        ("s3://b/model", "cannot use s3://"),
        ("simplecache::gs://b/model", "cannot use simplecache::gs://"),
        ("http://localhost:9000/model", "on this machine"),
        ("gs://b/model --revision v2", "--revision applies to a hub name"),
        ("m --tokenizer ./tokenizer", "--tokenizer ./tokenizer is a path"),
        ("m --compile-cache programs", "--compile-cache programs is a path inside each pod"),
        ("m --compile-cache /cache/programs", "--cache-claim"),
        ("m --compile-cache s3://b/programs", "cannot use s3://"),
        ("m --compile-cache https://me:hunter2@host/programs", "password"),
        ("m --chat-template missing.jinja", "missing.jinja"),
        ("m --chat-template notes.txt", "holds no Jinja"),
        ("m --kind job -i in.jsonl -o gs://b/out", "The input in.jsonl is a path"),
        ("m --kind job -i s3://b/in -o gs://b/out", "cannot use s3://"),
        ("m --kind job -i gs://b/in -o out.jsonl", "deleted"),
        ("m --kind job -i gs://b/in -o file:///tmp/out.jsonl", "deleted"),
        ("m --kind job -i gs://b/in -o /cache/out", "deleted"),
        ("m --kind job -i gs://b/in -o /cache-out/o --cache-claim c", "deleted"),
        ("m --kind job -i gs://b/in -o /cache/../o --cache-claim c", "deleted"),
        ("m --kind job -i gs://b/in -o /cache/o --cache-claim c --download-dir /data", "deleted"),
        ("m --kind job -i gs://b/in -o memory://out", "cannot use memory://"),
        ("m --kind job -i gs://b/in -o https://host/out", "cannot use https://"),
        ("m --kind job -i gs://b/in -o gs://b/out/", "is a folder"),
        ("http://me:hunter2@host/m --revision v2", "password"),
        ("https://me:a/hunter2@host/m", "password"),
        ("m --tokenizer https://hunter2@host/t", "password"),
        ("m --chat-template https://me:hunter2@host/t.jinja", "password"),
        ("m --served-model-name https://me:hunter2@host/m", "password"),
        ("m --image me:hunter2@registry/podserve", "password"),
        ("m --kind job -i https://me:hunter2@host/in -o gs://b/out", "password"),
        ("m --kind job -i gs://b/in -o sftp://me:hunter2@host/out", "password"),
    ],
)
def test_a_place_that_the_pods_cannot_use_is_refused(words, cause, capsys, tmp_path, monkeypatch):
    (tmp_path / "models/mine").mkdir(parents=True)
    (tmp_path / "notes.txt").write_text("No template")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        manifest_text(*words.split(), "--tpu", "v6e-8")
    said = capsys.readouterr().err
    assert cause in said and "hunter2" not in said


@pytest.mark.parametrize(
    ("words", "location", "comment"),
    [
        ("", None, "Every new TPU pod compiles"),
        ("--compile-cache gs://b/p --cache-claim c", "gs://b/p", "can run code"),
        ("--cache-claim c --download-dir /data/", "/data/programs", "can run code"),
        ("--cache-claim c --compile-cache /cache/p", "/cache/p", "can run code"),
        ("--cache-claim c --no-compile-cache", False, ""),
    ],
)
def test_the_pods_get_the_compile_cache(words, location, comment, monkeypatch):
    words = ("m", "--tpu", "v6e-8", "--compile-cache-size", "2GB", *words.split())
    (application,) = serve_config(manifest(*words))["applications"]
    *_, of_job = batch_call(manifest(*words, *JOB)["spec"]["entrypoint"], monkeypatch)
    for settings in (parse_settings(application["args"]), of_job):
        assert (settings.compile_cache, settings.compile_cache_size) == (location, 2 * 10**9)
    assert comment in manifest_text(*words)


def test_a_job_passes_on_the_flags_of_a_batch(monkeypatch):
    defaults = {"stop": ["$(HOME)", "it's"], "max_tokens": 4}
    flags = ["-i", "gs://b/more/*.csv", "--prompt-column=-a b", "--id-column", "", "--retry-errors"]
    flags += ["--request-defaults", json.dumps(defaults), "--max-error-rate", "0"]
    job = manifest("a/model", "--tpu", "v6e-8", *JOB, *flags)
    sources, _, options, _ = batch_call(job["spec"]["entrypoint"], monkeypatch, own_arguments=3)
    assert sources == ["gs://b/in.jsonl", "gs://b/more/*.csv"]
    assert options == BatchOptions("-a b", "", defaults, 0, True)


def test_paths_on_the_claim_are_accepted(monkeypatch):
    paths = ("/cache/m", "--chat-template", "/cache/t.jinja", "-i", "/cache/in", "-o", "/cache/a/o")
    flags = (
        "--kind",
        "job",
        "--tpu",
        "v6e-8",
        "--cache-claim",
        "c",
        "--image",
        "podserve:1@sha256:0f",
    )
    job = yaml.safe_load(manifest_text(*paths, *flags))
    *files, settings = batch_call(job["spec"]["entrypoint"], monkeypatch)
    assert files == [["/cache/in"], "/cache/a/o"]
    assert (settings.model, settings.chat_template) == ("/cache/m", "/cache/t.jinja")


def test_it_needs_no_network_no_heavy_library_and_shows_no_key(monkeypatch):
    script = """
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and sys.exit(event))
sys.modules.update(dict.fromkeys(["ray", "torch", "transformers", "huggingface_hub"]))
from podserve.cluster.cli.main import main
main(["manifest", "no/such-model", "--tpu", "v5p-8"])
"""
    monkeypatch.setenv("PODSERVE_API_KEY", "hunter2")
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "kind: RayService" in printed and "hunter2" not in printed


def test_the_shutdown_timeout_is_how_long_every_pod_may_drain():
    resource = manifest("m", "--tpu=v6e-8", "--shutdown-timeout=45")
    assert resource["spec"]["rayClusterDeletionDelaySeconds"] == 45
    assert serve_config(resource)["applications"][0]["args"]["shutdown_timeout"] == 45
    for group in groups_of(resource).values():
        assert group["template"]["spec"]["terminationGracePeriodSeconds"] == 55
        assert "45" in container_of(group)["lifecycle"]["preStop"]["exec"]["command"][-1].split()


def test_the_pods_that_have_the_api_key_wait_for_the_admin_key_too():
    groups = groups_of(manifest("m", "--tpu=v6e-8", "--enable-admin-api")).values()
    variables = [{each["name"]: each for each in container_of(group)["env"]} for group in groups]
    keys = [each["PODSERVE_ADMIN_KEY"] for each in variables if "PODSERVE_API_KEY" in each]
    references = [key["valueFrom"]["secretKeyRef"] for key in keys]
    assert {(each["key"], each.get("optional", False)) for each in references} == {
        ("admin-key", False)
    }
