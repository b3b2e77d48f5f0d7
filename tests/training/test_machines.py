"""Two machines, as network namespaces joined by a cable, each with a folder of its own."""

import ctypes
import os
import shutil
import subprocess
from functools import partial

import pytest

from .jobs import SPACE, kill_if_alive, processes, rows, saved_steps, summary, wait_for


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True, timeout=20)


@pytest.fixture
def hosts():
    if not shutil.which("ip") or os.geteuid() != 0:
        pytest.skip("network namespaces need root and iproute2")
    names = [f"zoo-{os.getpid()}-{number}" for number in range(2)]
    try:
        ip("netns", "add", names[0])
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot make a network namespace: {error.stderr}")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        yield names
    finally:
        for name in names:
            for pid in subprocess.run(["ip", "netns", "pids", name], capture_output=True, text=True).stdout.split():
                kill_if_alive(int(pid))
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def move_to(host):
    """As `ip netns exec`, for a process that is running."""
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "cable"


def launch(jobs, hosts, folders):
    options = ["--nnodes=2", "--master-addr=192.0.2.1"]
    return [
        jobs.torchrun([*options, f"--node-rank={at}"], "--config=job.yaml", folder=folder, patch=partial(move_to, host))
        for at, (host, folder) in enumerate(zip(hosts, folders, strict=True))
    ]


def test_a_job_on_two_machines_takes_settings_table_and_state_from_the_first(hosts, jobs, shapes, tmp_path):
    first, second = folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        shutil.copytree(shapes, folder / "data")
    settings = f"data: data\nspace: {SPACE}\nbatch_size: 12\nworkers: 0\ndevice: cpu\nepochs: 4\nfinetune_epochs: 3\n"
    (first / "job.yaml").write_text(settings + "save_every: 3\nresume: true\noutput: run\n")
    launchers = launch(jobs, hosts, folders)
    wait_for(lambda: max(saved_steps(first / "run"), default=0) >= 3 or not launchers[0].process.is_alive(), 150)
    for pid in processes(launchers[1].log):
        kill_if_alive(pid)
    assert all(launcher.wait(60) for launcher in launchers)
    table = (first / "run" / "latency.json").read_bytes()
    launchers = launch(jobs, hosts, folders)
    assert [launcher.wait(150) for launcher in launchers] == [0, 0], launchers[0].output
    found = summary(first / "run")
    assert found["world_size"] == 2
    assert 3 <= found["resumed_from_step"] < found["steps"]
    assert [row["step"] for row in rows(first / "run")] == list(range(1, found["steps"] + 1))
    assert (first / "run" / "latency.json").read_bytes() == table
    assert {path.name for path in second.iterdir()} == {"data"}
