"""The examples in deploy/ agree with the product. Nothing here builds or starts a container."""

import json
import re
import tomllib
from pathlib import PurePath

import yaml

from concordia.monitor.health import PROBE_TIMEOUT
from concordia.settings import Settings, check_unknown_variables
from tests.conftest import ROOT


def test_the_pods_settings_and_probes_work(start_monitored, endpoint):
    deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in container["env"]}
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert check_unknown_variables(variables) == []
    start_monitored().execute("cuda.start(); buffer(1000)")
    for probe in (container["readinessProbe"], container["livenessProbe"]):
        assert str(Settings.load(variables).metrics) == f"0.0.0.0:{ports[probe['httpGet']['port']]}"
        assert probe["timeoutSeconds"] > PROBE_TIMEOUT
        status, body = endpoint.get(probe["httpGet"]["path"])
        assert status == 200, body


def test_the_image_links_commands_that_are_installed():
    installed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    *targets, _ = re.search(r"^RUN ln -s (.*)", dockerfile, re.MULTILINE)[1].split()
    entry = re.search(r'^ENTRYPOINT \["(.*?)"', dockerfile, re.MULTILINE)[1]
    assert {entry} <= {PurePath(each).name for each in targets} <= installed.keys()


def test_alerts_and_panels_use_series_that_exist(start_monitored, endpoint):
    program = start_monitored()
    program.execute("cuda.start(); buffer(1000)")
    program.checkpoint()
    series = endpoint.get_metrics()
    (group,) = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"]
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    for query in [*group["rules"], *(target for each in panels for target in each["targets"])]:
        (name,) = re.findall(r"concordia_(\w+)", query["expr"])
        label_values = {value for key in series if key[0] == name for value in key}
        patterns = re.findall(r'(?:event|state|injected)=~?"(.*?)"', query["expr"])
        assert {name, *(value for each in patterns for value in each.split("|"))} <= label_values


def test_the_systemd_units_settings_are_valid():
    unit = (ROOT / "deploy/concordia-server.service").read_text()
    variables = dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.MULTILINE))
    assert check_unknown_variables(variables) == []
    assert Settings.load(variables).restart == (5, 600)
