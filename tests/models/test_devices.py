import socket

import numpy as np
import pytest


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


def test_four_devices_with_accumulation_and_remat(workshop, flags, one_device, tmp_path):
    run = workshop.train(tmp_path, *flags, "--devices", 4, "--accumulation", 2, "--remat")
    assert_follows(run, one_device, devices=4)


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
