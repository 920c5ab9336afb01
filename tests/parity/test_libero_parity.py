"""LIBERO's own task lists and initial states, with a stand-in for the environment, which needs the assets."""

import functools
import types

import numpy as np
import pytest

from tests.libero_stand_in import Closer, Environment
from visuomotor import UserError, rollout
from visuomotor.sim import libero


@pytest.fixture(autouse=True)
def stand_in(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LIBERO_CONFIG_PATH", str(tmp_path_factory.getbasetemp() / "libero"))
    parts = {"envs": types.SimpleNamespace(OffScreenRenderEnv=Environment), "benchmark": libero._imported("benchmark")}
    monkeypatch.setattr(libero, "_imported", parts.get)
    monkeypatch.setattr(Environment, "started", [])


@functools.cache
def tasks_of(name):
    return libero._imported("benchmark").get_benchmark_dict()[name]()


@pytest.mark.parametrize("name", libero.SUITES[:5])
def test_initial_states_are_those_that_torch_loads(name):
    for number in range(tasks_of(name).n_tasks):
        np.testing.assert_array_equal(
            libero.initial_states(tasks_of(name), number), tasks_of(name).get_task_init_states(number), strict=True
        )


def test_the_standard_protocol(tmp_path):
    results = rollout(policy := Closer(), tmp_path, suite="libero_spatial", episodes=3, videos=0)
    tasks = tasks_of("libero_spatial")
    solved = ["ramekin" in task for task in tasks.get_task_names() for _ in range(3)]
    assert [(one["success"], one["steps"]) for one in results["episodes"]] == [(ok, 12 if ok else 220) for ok in solved]
    assert 0 < results["rows"]["all"]["success"] < 1 and policy.steps[:4] == [10, 15, 20, 10]
    expected = [
        (tasks.get_task_bddl_file_path(n), state) for n in range(10) for state in tasks.get_task_init_states(n)[:3]
    ]
    np.testing.assert_equal(Environment.started, expected)
    with pytest.raises(UserError, match="needs LIBERO-Plus, and the package `libero` here is LIBERO"):
        rollout(policy, tmp_path, suite="libero_plus_10")
    with pytest.raises(UserError, match="has 50 initial states"):
        rollout(policy, tmp_path, suite="libero_10", episodes=51)
