import argparse
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from fp16gemm.models.training.devices import add_cluster_flags, join_cluster


@pytest.fixture(scope="module")
def flags(workshop):
    return "--config", workshop.without_dropout, "--precision", "fp32"


@pytest.fixture(scope="module")
def one_device(workshop, flags, tmp_path_factory):
    return workshop.train(tmp_path_factory.mktemp("one"), *flags)


def assert_follows(run, one_device, devices):
    assert run.summary["devices"] == devices
    np.testing.assert_allclose(run.column("loss"), one_device.column("loss"), rtol=1e-4)
    assert run.summary["eval_loss"] == pytest.approx(one_device.summary["eval_loss"], rel=1e-4)


@pytest.mark.thorough
def test_four_devices_with_accumulation_and_remat(workshop, flags, one_device, tmp_path):
    run = workshop.train(tmp_path, *flags, "--devices", 4, "--accumulation", 2, "--remat")
    assert_follows(run, one_device, devices=4)


@pytest.mark.thorough
def test_two_processes(workshop, flags, one_device, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = ("--devices", 2, "--coordinator", address, "--num-processes", 2, "--process-id")
    processes = [workshop.start(tmp_path, *flags, *cluster, rank, devices=1) for rank in (0, 1)]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert "in 2 processes" in outputs[0] and "held-out" not in outputs[1]
    assert_follows(workshop.run(tmp_path), one_device, devices=2)


@pytest.mark.thorough
def test_sigterm_ends_a_process_of_a_cluster_that_has_not_begun_to_train():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    program = f"""
import argparse, signal
from fp16gemm.models.training.devices import join_cluster
flags = dict(coordinator="{address}", num_processes=1, process_id=0, distributed=False, out="run")
join_cluster(argparse.Namespace(**flags))
signal.raise_signal(signal.SIGTERM)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    ended = subprocess.run(
        [sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[3], timeout=300
    )
    assert ended.returncode == -signal.SIGTERM


BY_HAND = "--coordinator host:1 --num-processes 2 --process-id 0"


@pytest.mark.parametrize(
    ("flags", "tasks", "expected"),
    [
        (BY_HAND, "1(x2)", {"cluster_detection_method": "deactivate"}),
        ("--distributed", "1(x2)", {"local_device_ids": [0, 1, 2, 3]}),
        (BY_HAND, "4(x2)", {}),
        ("--distributed", "4(x2)", {}),
    ],
)
def test_a_slurm_task_that_is_alone_on_its_node_keeps_its_gpus(monkeypatch, flags, tasks, expected):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    jax.devices()  # so that JAX has started before the variables below could mislead it
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", tasks)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    parser = argparse.ArgumentParser()
    add_cluster_flags(parser)
    join_cluster(parser.parse_args(flags.split(), argparse.Namespace(out="run")))
    assert calls == [expected]
