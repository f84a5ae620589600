import os
import re
import subprocess
import sys
from dataclasses import replace

from concordia.commands import doctor
from tests.conftest import ROOT
from tests.fakes import fake_driver, multi_gpu


def run_doctor(driver, **environment):
    """The exit status, each check's outcome, and the output on one line."""
    done = subprocess.run(
        [sys.executable, "-m", "concordia.commands.main", "doctor"],
        env=os.environ | {"LD_LIBRARY_PATH": str(driver)} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    outcomes = re.findall(r"^\w+", done.stdout, re.MULTILINE)
    return done.returncode, outcomes, " ".join(done.stdout.split())


def build_library(path, source):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def build_driver(directory, statements):
    headers = "".join(f"#include <{name}.h>\n" for name in ("signal", "stdio", "unistd"))
    source = f"{headers}__attribute__((constructor)) static void start(void) {{ {statements} }}"
    return build_library(directory / "libcuda.so.1", source).parent


def test_a_healthy_machine_passes_whatever_the_settings(tmp_path):
    events = tmp_path / "events.jsonl"
    status, outcomes, text = run_doctor(
        fake_driver.build(), CONCORDIA_EVENTS=str(events), CONCORDIA_INTERVAL="1h"
    )
    assert (status, outcomes) == (0, ["ok"] * len(doctor.CHECKS)), text
    assert re.search(r"Fake GPU[ \d]*, compute capability 9\.0", text)
    assert text.count("calls replayed") == 2
    assert "Report:" not in text, "its own faults must not be filed as incidents"
    assert not any(check.advice in text for check in doctor.CHECKS)
    assert not events.exists()


def test_without_a_driver_the_rest_is_skipped(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # hides any real one
    status, outcomes, text = run_doctor(tmp_path)
    assert (status, outcomes) == (1, ["FAILED"] + ["skipped"] * (len(doctor.CHECKS) - 1))
    assert "file too short" in text
    assert "--gpus all" in text


def test_exclusive_mode_is_named_and_what_does_not_need_it_still_runs():
    status, outcomes, text = run_doctor(fake_driver.build(), FAKE_COMPUTE_MODE="3")
    assert (status, outcomes) == (1, ["ok", "FAILED", *["ok"] * 3, *["skipped"] * 3])
    assert "EXCLUSIVE_PROCESS" in text
    assert "nvidia-smi -c DEFAULT" in text


def test_a_driver_that_cannot_be_copied_fails_with_the_refusal(tmp_path, monkeypatch):
    denial = build_library(tmp_path / "deny.so", "long sendfile(void) { return -1; }")
    monkeypatch.setenv("LD_PRELOAD", f"{os.environ.get('LD_PRELOAD', '')} {denial}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_driver.build()))
    check = next(check for check in doctor.CHECKS if check.probe == "second_instance")
    monkeypatch.setattr(doctor, "CHECKS", [replace(check, dependencies=())])
    (finding,) = doctor.run_checks()
    assert finding.outcome == "FAILED"
    assert "no new driver instance can be created" in " ".join(finding.detail)


def test_a_driver_that_crashes_is_reported_as_text(tmp_path):
    driver = build_driver(tmp_path, r'dprintf(2, "[red]\033[2J\xff\n"); raise(SIGKILL);')
    status, outcomes, text = run_doctor(driver)
    assert (status, outcomes[0]) == (1, "FAILED")
    assert r"[red]\x1b[2J" in text
    assert "killed by signal 9" in text


def test_a_driver_that_hangs_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_driver(tmp_path, "sleep(200);")))
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    finding = next(doctor.run_checks(timeout=1))
    assert (finding.outcome, finding.detail) == ("FAILED", ["no answer in 1 s"])
    assert started[0].wait() == -9


def run_node_checks(monkeypatch, tmp_path, device_count, *probes, **environment):
    """The findings by probe, of those in `probes` alone."""
    environment |= multi_gpu.get_environment(device_count) | {"FAKE_NCCL": str(tmp_path)}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    checks = [replace(each, dependencies=()) for each in doctor.NODE_CHECKS if each.probe in probes]
    monkeypatch.setattr(doctor, "CHECKS", [])
    monkeypatch.setattr(doctor, "NODE_CHECKS", checks)
    return {finding.check.probe: finding for finding in doctor.run_checks()}


def test_a_healthy_node_passes_every_node_check(tmp_path):
    environment = multi_gpu.get_environment(3) | {"FAKE_NCCL": str(tmp_path), "FAKE_MULTICAST": "2"}
    status, outcomes, text = run_doctor(multi_gpu.build(), **environment)
    assert (status, outcomes) == (0, ["ok"] * len(doctor.CHECKS + doctor.NODE_CHECKS)), text
    assert "3 GPUs, of which 2 can access GPU 0" in text


def test_checks_for_absent_hardware_are_omitted(monkeypatch, tmp_path):
    probes = "peer_access", "nvls", "spare_rank"
    findings = run_node_checks(monkeypatch, tmp_path, 2, *probes, FAKE_P2P="0")
    assert {probe: each.outcome for probe, each in findings.items()} == {"peer_access": "ok"}
    assert findings["peer_access"].detail == ["2 GPUs, of which 0 can access GPU 0"]


def test_a_faulty_peer_link_is_reported(monkeypatch, tmp_path):
    (finding,) = run_node_checks(monkeypatch, tmp_path, 2, "peer_access", FAKE_P2P="2").values()
    assert finding.outcome == "FAILED"
    assert "GPU 1 reads wrong bytes" in finding.detail


def test_too_few_multicast_objects_for_a_standby_fail_the_nvls_check(monkeypatch, tmp_path):
    (finding,) = run_node_checks(monkeypatch, tmp_path, 2, "nvls", FAKE_MULTICAST="1").values()
    assert finding.outcome == "FAILED"
    assert "a standby communicator cannot be created" in " ".join(finding.detail)


def test_a_setting_that_leaves_jobs_unprotected_is_named(monkeypatch, tmp_path):
    findings = run_node_checks(monkeypatch, tmp_path, 2, "nccl_job", NCCL_CUMEM_ENABLE="0")
    assert findings["nccl_job"].outcome == "FAILED"
    assert "set NCCL_CUMEM_ENABLE=1" in " ".join(findings["nccl_job"].detail)
