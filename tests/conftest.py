import gc
import importlib.metadata
import os
import re
import resource
import signal
from pathlib import Path

import pytest

from benchmarks import emulators

# Before any client is imported. Outside the bucket tests, both kinds of bucket lead to a closed port.
os.environ.update(emulators.endpoint("s3", 9) | emulators.endpoint("gs", 9))
# The tests compile many programs, and run each only briefly.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Its older emitters compile in a third of the time.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"

from tests import helpers

gc.set_threshold(50_000, 20, 20)  # Tracing makes many objects that live long.


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One cache for the whole run, parallel workers included, so that each program compiles once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VISUOMOTOR_CACHE", str(folder))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder / "xla"))
        from visuomotor.train.compilation import use_compilation_cache

        use_compilation_cache()
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.01")
        yield folder


@pytest.fixture(autouse=True)
def capped(request):
    """A property-based test fails, and does not hang or exhaust the machine, on an input that is costly to read."""
    if not getattr(request.function, "is_hypothesis_test", False) or not (status := Path("/proc/self/status")).exists():
        yield
        return
    used = 1024 * int(re.search(r"VmData:\s*(\d+)", status.read_text())[1])
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**31, limits[1]))
    signal.signal(signal.SIGPROF, lambda *_: pytest.fail("It took two minutes of processor time."))
    signal.setitimer(signal.ITIMER_PROF, 120)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VISUOMOTOR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    """Twelve episodes of 24 steps in three shards. Tests must not change them."""
    return helpers.write_squares(tmp_path_factory.mktemp("data") / "squares")


@pytest.fixture(scope="session")
def finished(squares, tmp_path_factory):
    """A terra/debug run on `squares`. Tests must not change it."""
    return helpers.train(squares, tmp_path_factory.mktemp("runs") / "finished")


@pytest.fixture(scope="session")
def annotated(tmp_path_factory):
    """Ten annotated episodes in the release's LeRobot form. Tests must not change them."""
    from tests import robointer_release as release

    return release.write_one_task(tmp_path_factory.mktemp("data") / "annotated")


@pytest.fixture(scope="session")
def planner(annotated, tmp_path_factory):
    """A tiny planner whose plans parse. Tests must not change it."""
    return helpers.train(annotated, tmp_path_factory.mktemp("runs") / "planner", **helpers.PLANNER)


@pytest.fixture(scope="session")
def lapa(squares, tmp_path_factory):
    return helpers.train(squares, tmp_path_factory.mktemp("runs") / "lapa", **helpers.LAPA)


@pytest.fixture(scope="session")
def univla(squares, tmp_path_factory):
    return helpers.train(squares, tmp_path_factory.mktemp("runs") / "univla", **helpers.UNIVLA)
