import os

import pytest

from pipeline.utils import cpu

PASSIVE = {"OMP_WAIT_POLICY": "PASSIVE"}


@pytest.mark.parametrize(
    ("busy_cores", "expects_load", "user_environment", "expected"),
    [
        (0, False, {}, cpu.SPIN_LIMIT_ENVIRONMENT),
        (1, False, {}, PASSIVE),
        (0, True, {}, PASSIVE),
        (0, False, {"GOMP_SPINCOUNT": "7"}, cpu.SPIN_LIMIT_ENVIRONMENT | {"GOMP_SPINCOUNT": "7"}),
        (1, True, {"OMP_WAIT_POLICY": "ACTIVE"}, {"OMP_WAIT_POLICY": "ACTIVE"}),
    ],
)
def test_spinning_follows_the_load_unless_the_user_overrides_it(
    monkeypatch, busy_cores, expects_load, user_environment, expected
):
    monkeypatch.setattr(cpu, "measure_busy_cores", lambda: busy_cores)
    monkeypatch.setattr(os, "environ", dict(user_environment))
    cpu.limit_thread_spinning(expects_load)
    assert os.environ == expected
