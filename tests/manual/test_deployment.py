"""The Dockerfile and the examples of docs/operating.md agree with the server that they start."""

import json
import re
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import yaml

from jaxllm.cli import main
from jaxllm.engine.options import EngineOptions
from tests.support.manual import ROOT, blocks, command_lines, save_example_config
from tests.support.servers import server_thread

PAGE = ROOT / "docs/operating.md"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
ENTRYPOINT, HEALTH_CHECK = (
    json.loads(re.search(rf"\b{word} (\[.*)", DOCKERFILE)[1]) for word in ("ENTRYPOINT", "CMD")
)
PORT = re.search(r"^EXPOSE (\d+)", DOCKERFILE, re.MULTILINE)[1]


def settings_of(command):
    with mock.patch("jaxllm.server.process.serve") as serve:
        assert command[0].endswith("jaxllm")
        assert main(command[1:]) == 0
    specs, settings = serve.call_args.args
    for spec in specs:
        EngineOptions.from_keywords(spec.engine_keywords)
    return settings


def test_the_container_listens_on_its_port_and_has_time_to_drain():
    _, run = command_lines(PAGE, "docker")
    settings = settings_of(ENTRYPOINT + run[run.index("jaxllm") + 1 :])
    assert (settings.host, settings.port) == ("0.0.0.0", int(PORT))
    assert int(run[run.index("--stop-timeout") + 1]) > settings.shutdown_timeout


def test_the_unit_starts_a_server_that_has_time_to_drain(tmp_path):
    unit = dict(re.findall(r"^(\w+)=(.*)", *blocks(PAGE, "ini"), re.MULTILINE))
    *command, _ = shlex.split(unit["ExecStart"])
    settings = settings_of([*command, str(save_example_config(tmp_path / "models.yaml"))])
    assert int(unit["TimeoutStopSec"]) > settings.shutdown_timeout


def test_the_pod_listens_on_its_port_and_has_time_to_drain():
    pod = next(yaml.safe_load_all(*blocks(PAGE, "yaml")))["spec"]["template"]["spec"]
    [container] = pod["containers"]
    settings = settings_of(ENTRYPOINT + container["args"])
    assert [x["containerPort"] for x in container["ports"]] == [settings.port]
    assert pod["terminationGracePeriodSeconds"] > settings.shutdown_timeout
    volumes = json.loads(re.search(r"^VOLUME (.*)", DOCKERFILE, re.MULTILINE)[1])
    assert [x["mountPath"] for x in container["volumeMounts"]] == volumes


@pytest.mark.slow
def test_the_health_check_needs_no_key_and_fails_with_the_server(tiny_folder, monkeypatch):
    with server_thread({"m": tiny_folder}) as server:
        script = HEALTH_CHECK[-1].replace(PORT, server.url.rpartition(":")[2])
        command = [sys.executable, *HEALTH_CHECK[1:-1], script]
        assert subprocess.run(command).returncode == 0
        monkeypatch.setattr(server.fleet, "has_lost_weights", lambda: True)
        assert subprocess.run(command).returncode == 1
