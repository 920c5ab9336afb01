"""Jobs of several real processes on loopback. `make bench-pod` goes through more shapes and more kills."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

import terra_jax
from benchmarks import emulators
from benchmarks.jobs import Job
from tests.helpers import assert_trees_equal, train, train_arguments
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import open_run

# Notes what each host scans, computes and reads, and then is the command.
SPY = """
import os, sys
from visuomotor import cli
from visuomotor.backbones.features import CachedFeatures
from visuomotor.data.columns import Column
from visuomotor.data.formats import rlds_scan

def spy(owner, name, describe):
    original = getattr(owner, name)
    def noted(*arguments):
        result = original(*arguments)
        os.write(2, f"\\nSPY {name} {describe(result, *arguments)}\\n".encode())
        return result
    setattr(owner, name, noted)

spy(rlds_scan, "scan_shard", lambda _, path, *rest: path.name)
spy(Column, "_write", lambda _, column, part, *rest: (column.folder.name, part))
spy(CachedFeatures, "augmented", lambda _, self, picks, rng, rows: rows.tolist())
sys.exit(cli.main(sys.argv[1:]))
"""


def job(data, workdir, disks, hosts, devices=1, program=("-m", "visuomotor"), env=lambda host: {}, **settings):
    return Job([*program, *train_arguments(data, workdir, **settings)], disks, hosts, devices, env)


def losses(workdir):
    return {row["step"]: row["loss"] for row in read_metrics(workdir)}


def test_two_hosts_share_the_work_stop_together_and_go_on_as_one(squares, tmp_path):
    finished = train(squares, tmp_path / "alone", dtype="float32")  # bfloat16 would round differently on each mesh.
    run, shape = tmp_path / "run", {"mesh__fsdp": 2, "mesh__tensor": 2, "compute__microbatches": 2}
    pod = job(squares, run, tmp_path / "disks", 2, 2, ("-c", SPY), **shape, checkpoint_every=100, dtype="float32")
    assert pod.until(lambda: len(read_metrics(run)) > 20), pod.log()
    pod.processes[1].send_signal(signal.SIGTERM)
    assert pod.wait() == [143, 143], pod.log()
    saved = open_run(run).latest()[1]
    assert 20 < saved < 30 and all(f"with step {saved} saved" in pod.log(host) for host in (0, 1))

    def noted(name):
        return [{line for line in pod.log(host).splitlines() if line.startswith(f"SPY {name}")} for host in (0, 1)]

    for name, count in [("scan_shard", 3), ("_write", 6)]:
        ours, theirs = noted(name)
        assert len(ours) + len(theirs) == len(ours | theirs) == count and ours and theirs
    assert noted("augmented") == [{"SPY augmented [0, 1, 2, 3]"}, {"SPY augmented [4, 5, 6, 7]"}]

    shutil.rmtree(tmp_path / "disks")
    alone = job(squares, run, tmp_path / "disks", 1, program=("-c", SPY), dtype="float32")
    assert alone.wait() == [0] and "SPY scan" not in alone.log() and "SPY _write" not in alone.log()
    assert list(losses(run)) == list(range(1, 31)) and losses(run) == pytest.approx(losses(finished), rel=2e-4)


def test_two_hosts_save_to_a_bucket_and_a_lost_one_ends_the_other(squares, finished, tmp_path):
    with emulators.server("gs", tmp_path / "server") as port:
        bucket = emulators.endpoint("gs", port) | {"FSSPEC_GS": '{"token": "anon"}', "VISUOMOTOR_HOST_TIMEOUT": "20"}
        run, settings = f"gs://{emulators.BUCKET}/run", {"mesh__fsdp": 2, "refine_steps": 0, "steps": 100_000}
        pod = job(squares, run, tmp_path / "disks", 2, env=lambda _: bucket, **settings)

        def has_saved():
            url = f"{bucket['STORAGE_EMULATOR_HOST']}/storage/v1/b/{emulators.BUCKET}/o?prefix=run/checkpoints"
            return "Stage" in pod.log() and b"0/_CHECKPOINT_METADATA" in emulators.fetch(url)

        assert pod.until(has_saved), pod.log()
        pod.processes[1].kill()
        assert pod.wait(60) == [42, -9] and "Host 1 stopped answering" in pod.log(), pod.log()
        load = f"import terra_jax; t = terra_jax.load('{run}'); print(t.step, t.weights.variables['sigma'])"
        loaded = subprocess.run([sys.executable, "-c", load], env=os.environ | bucket, capture_output=True, text=True)
    step, sigma = loaded.stdout.split()
    assert int(step) % 10 == 0 and float(sigma) == terra_jax.load(finished).weights.variables["sigma"], loaded.stderr


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (lambda disk: {"VISUOMOTOR_CACHE": str(disk)}, "Host 1 does not see what host 0 writes in the cache"),
        (lambda _: {"VISUOMOTOR_DEVICES": "8"}, "has 2 cpu device(s) on 2 host(s), and VISUOMOTOR_DEVICES asks for 8"),
    ],
    ids=["cache", "devices"],
)
def test_a_pod_that_is_not_as_it_should_be_is_refused(squares, tmp_path, own, cause):
    pod = job(squares, tmp_path / "run", tmp_path, 2, env=lambda host: own(tmp_path / f"cache{host}"))
    assert pod.wait(120) == [1, 1] and all(
        cause in pod.log(host) and "Traceback" not in pod.log(host) for host in (0, 1)
    )


def test_a_full_disk_leaves_the_last_checkpoint_whole(squares, finished, tmp_path, cache):
    run = shutil.copytree(finished, tmp_path / "run")
    alone = job(squares, run, tmp_path, 1, env=lambda _: {"VISUOMOTOR_CACHE": str(cache)}, refine_steps=12)
    assert alone.until(lambda: "Stage refine" in alone.log())
    resource.prlimit(alone.processes[0].pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    assert alone.wait() == [1] and "A checkpoint could not be written" in alone.log(), alone.log()
    assert_trees_equal(terra_jax.load(run).weights.variables, terra_jax.load(finished).weights.variables)

    settings = {"refine_steps": 12, "profile__start": 31, "profile__steps": 1, "wandb__project": "robots"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODE": "offline", "DIR": tmp_path, "ERROR_REPORTING": "false", "SILENT": "true"}.items():
            patch.setenv(f"WANDB_{name}", str(value))
        train(squares, run, **settings)
    last = read_metrics(run)[-1]
    assert list(losses(run)) == list(range(1, 33)) and list((run / "tensorboard").rglob("*.xplane.pb"))
    assert last["clips_per_second"] == 8 * last["steps_per_second"] and 0 < last["share_of_peak"] < 1
    [logged] = tmp_path.glob(f"wandb/offline-run-*/run-{open_run(run).record['id']}.wandb")
    assert json.dumps(last["loss"]).encode() in logged.read_bytes()
