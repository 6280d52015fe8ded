import errno
import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
from fp16gemm.models.errors import InputError
from fp16gemm.models.training.checkpoint import Checkpoints
from fp16gemm.models.training.ledger import FILE_NAME, Ledger


def state(step):
    return {"weights": {"w": np.full(500, step, np.float32)}, "key": np.array([1, step], np.uint32)}


def opened(folder):
    return Checkpoints(folder, Ledger(folder))


def listed(folder):
    return sorted(set(os.listdir(folder)) - {FILE_NAME})


@pytest.fixture
def checkpoints(tmp_path):
    saved = opened(tmp_path)
    for step in (8, 9, 10):
        saved.save(step, state(step), {"note": step}, lambda _: None)
    return saved


def test_the_newest_two_are_kept_and_the_newest_is_restored(checkpoints, tmp_path):
    assert listed(tmp_path) == ["step_10", "step_9"]
    newest = opened(tmp_path).newest()
    assert (newest.step, newest.metadata) == (10, {"note": 10})
    np.testing.assert_equal(newest.restore(state(0)), state(10))


def flip_a_bit(folder):
    file = max((path for path in folder.rglob("d/*")), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def edit_manifest(folder, **changes):
    path = folder / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda folder: next(folder.rglob("d/*")).unlink(),
        lambda folder: os.truncate(folder / "checkpoint.json", 40),
        lambda folder: edit_manifest(folder, step=11),
    ],
)
def test_a_damaged_checkpoint_is_named_and_never_displaces_a_sound_one(
    checkpoints, tmp_path, caplog, damage
):
    damage(tmp_path / "step_10")
    reopened = opened(tmp_path)
    np.testing.assert_equal(reopened.newest().restore(state(0)), state(9))
    assert "step_10 is damaged" in caplog.text
    reopened.save(11, state(11), {}, lambda _: None)
    assert listed(tmp_path) == ["step_11", "step_9"]


def test_with_all_damaged_or_too_new_nothing_starts_afresh(checkpoints, tmp_path):
    for folder in tmp_path.glob("step_*"):
        flip_a_bit(folder)
    with pytest.raises(InputError, match="every checkpoint"):
        checkpoints.newest()
    edit_manifest(tmp_path / "step_10", format_version=2)
    with pytest.raises(InputError, match="format version 2"):
        checkpoints.newest()


def test_a_full_disk_loses_no_earlier_checkpoint(checkpoints, tmp_path):
    def fill_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match=r"No space left on device; .*step_10 is intact"):
        checkpoints.save(11, state(11), {}, fill_disk)
    assert listed(tmp_path) == ["step_10", "step_9"]
    assert opened(tmp_path).newest().step == 10


def test_a_state_is_written_only_if_the_disk_has_room_for_it(checkpoints, tmp_path, monkeypatch):
    disk = SimpleNamespace(free=500 * 4 + 2 * 4 - 1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: disk)
    with pytest.raises(OSError, match=r"No space left on device; .*step_10 is intact"):
        checkpoints.save(11, state(11), {}, lambda _: None)
    assert listed(tmp_path) == ["step_10", "step_9"]
    disk.free += 1
    assert checkpoints.save(11, state(11), {}, lambda _: None).exists()
