import json
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest
import yaml

from podserve.cluster.scheduler_service.metrics import METRICS
from tests.support.kuberay import groups_of, manifest, manifest_text
from tests.support.server import ROOT

DEPLOY = ROOT / "deploy"
MONITORING = DEPLOY / "monitoring"


@pytest.mark.parametrize("name", ["rayservice.yaml", "rayjob.yaml"])
def test_an_example_is_what_the_command_in_its_first_line_prints(name):
    heading, _, rest = (DEPLOY / "examples" / name).read_text().partition("\n")
    assert rest == manifest_text(*shlex.split(heading.partition("podserve manifest")[2]))


def test_every_metric_that_the_dashboard_and_the_alerts_name_exists():
    exported = {each.name + "_bucket" * (each.kind == "histogram") for each in METRICS}
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    (alerts,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [rule["expr"] for rule in alerts["rules"]]
    queries.append(dashboard["templating"]["list"][1]["query"])
    for query in queries:
        named = set(re.findall(r"\w+:\w+", query))
        assert named and named <= exported, query


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool on PATH")
@pytest.mark.parametrize(
    ("route", "status", "growth", "alerts"),
    [
        ("/v1/completions", 503, False, ["PodserveServerErrors"]),
        ("/v1/completions", 401, False, ["PodserveClientErrors"]),
        ("/health", 503, False, []),
        ("other", 404, True, ["PodservePromptsGrew"]),
    ],
)
def test_prometheus_runs_the_dashboards_queries_and_fires_the_alerts(
    route, status, growth, alerts, tmp_path
):
    """Half of all replies are of this kind. With `growth`, prompts get long after two hours."""
    steady = "0+60x200"
    series = {
        'podserve:http_requests_total{route="/v1/completions", status="200"}': steady,
        f'podserve:http_requests_total{{route="{route}", status="{status}"}}': steady,
        'vllm:request_prompt_tokens_bucket{le="100.0"}': "0+60x119 7200x80" if growth else steady,
        'vllm:request_prompt_tokens_bucket{le="5000.0"}': steady,
        'vllm:request_prompt_tokens_bucket{le="+Inf"}': steady,
    }
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "3h",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts],
    }
    # No series has that instance, so these only have to run.
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [
        {"expr": target["expr"].replace("$__rate_interval", "1m").replace("$instance", "none")}
        for panel in panels
        for target in panel["targets"]
    ]
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [firing, *queries],
    }
    file = tmp_path / "test.yaml"
    file.write_text(yaml.dump({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", file], check=True)


def test_prometheus_scrapes_the_service_once():
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    service = yaml.safe_load((DEPLOY / "examples/rayservice.yaml").read_text())
    port = yaml.safe_load(service["spec"]["serveConfigV2"])["http_options"]["port"]
    (job,) = config["scrape_configs"]
    target = f"{service['metadata']['name']}-serve-svc.default.svc:{port}"
    assert job["static_configs"] == [{"targets": [target]}]


def test_the_image_has_the_pods_user_and_every_source_folder():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    pod = groups_of(manifest("m", "--tpu", "v6e-8"))["tpu"]["template"]["spec"]
    assert f"\nUSER {pod['securityContext']['runAsUser']}\n" in dockerfile
    copied = {
        name for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.M) for name in line.split()
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"]}
    assert needed <= copied
    assert all((ROOT / name).exists() for name in copied)


def test_the_build_context_is_what_the_image_copies_and_no_more():
    lines = re.findall(r"^COPY (.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.M)
    first, *rules = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.M)
    let_in = {rule.removeprefix("!") for rule in rules if rule.startswith("!")}
    assert (first, let_in) == ("*", {name for line in lines for name in line.split()})
