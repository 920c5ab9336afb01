"""Data, cache and workdir in buckets, against MinIO and gcp-storage-emulator on loopback."""

import itertools
import os
import uuid

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import terra_jax
from benchmarks import emulators
from tests.helpers import (
    assert_trees_equal,
    refusal,
    train,
    train_arguments,
    write_lerobot,
    write_squares,
    write_videos,
)
from tests.properties import quick
from tests.test_rlds import as_array_record
from visuomotor import UserError, clip_batches, open_dataset, storage
from visuomotor.data.clips import ClipSource, Picks, read_clips
from visuomotor.train import checkpoints, lease
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import open_run


@pytest.fixture(scope="module", params=["s3", "gs"])
def served(request, tmp_path_factory):
    if request.param == "s3" and not emulators.MINIO and not os.environ.get("REQUIRE_MINIO"):
        pytest.skip("MinIO is not installed: micromamba create -p ./.venv-minio -c conda-forge minio-server")
    with (
        emulators.server(request.param, tmp_path_factory.mktemp("server")) as port,
        pytest.MonkeyPatch.context() as patch,
    ):
        proxy = emulators.Proxy(port)
        for name, value in emulators.endpoint(request.param, proxy.port).items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        patch.setattr(lease, "RENEWAL_SECONDS", 0.2)
        yield request.param, proxy


@pytest.fixture
def proxy(served):
    yield served[1]
    served[1].delay = served[1].failures = 0


@pytest.fixture
def bucket(served):
    return storage.any_path(f"{served[0]}://{emulators.BUCKET}/{uuid.uuid4().hex} [é]")


def upload(folder, target):
    storage.copy_files(folder, target, list(storage.list_files(folder)))
    return str(target)


@quick
@given(st.lists(st.tuples(st.integers(0, 2**24), st.integers(0, 2**20)), max_size=12), st.booleans())
def test_coalescing_keeps_every_range_and_fetches_little_else(ranges, ascending):
    groups = list(storage.coalesce(ranges := sorted(ranges) if ascending else ranges, 2**18))
    assert list(itertools.chain(*groups)) == ranges
    for group in groups:
        assert all(0 <= later[0] - sum(earlier) <= 2**18 for earlier, later in itertools.pairwise(group))


@pytest.mark.parametrize("kind", ["tfrecord", "array_record", "video", "lerobot", "parquet_images"])
def test_a_dataset_reads_the_same_from_a_bucket(bucket, tmp_path, kind):
    writers = {
        "video": write_videos,
        "lerobot": lambda path: write_lerobot(path, "v3.0"),
        "parquet_images": lambda path: write_lerobot(path, dtype="image"),
    }
    folder = writers.get(kind, write_squares)(tmp_path / "data")
    if kind == "array_record":
        as_array_record(folder)
    remote, local = open_dataset(upload(tmp_path / "data", bucket / "data") + "/"), open_dataset(folder)
    assert (remote.name, remote.fingerprint, remote[1].instruction) == ("data", local.fingerprint, local[1].instruction)
    np.testing.assert_equal(*(next(iter(clip_batches(one, 8, size=32, cache_bytes=0))) for one in (remote, local)))


def test_a_clip_is_one_request_and_requests_overlap(squares, bucket, proxy):
    sources = [ClipSource(open_dataset(upload(squares, bucket)))]
    proxy.requests, proxy.most_waiting, proxy.delay = 0, 0, 0.5
    read_clips(sources, Picks(np.zeros(12, int), np.arange(12), np.arange(12)), 32)
    assert proxy.requests == 12 and proxy.most_waiting > 6


def test_a_changed_shard_is_noticed(squares, bucket, tmp_path):
    before = open_dataset(upload(squares, bucket))
    [other] = write_squares(tmp_path / "other", range(50, 54)).glob("*.tfrecord*")
    storage.copy_file(other, before.shards.path(0))
    assert open_dataset(bucket)[0].instruction == "move square 50"


def test_failed_requests_are_retried_but_not_for_ever(squares, bucket, proxy, monkeypatch, capsys):
    episode, expected = open_dataset(upload(squares, bucket))[0], open_dataset(squares)[0].frames("image", [3])
    proxy.failures = 1
    np.testing.assert_array_equal(episode.frames("image", [3]), expected)

    async def no_wait(*_, sleep=emulators.asyncio.sleep):
        await sleep(0)

    monkeypatch.setattr(emulators.asyncio, "sleep", no_wait)
    proxy.failures = 1000
    with pytest.raises(UserError, match=r"Cannot reach .*tfrecord-00000"):
        episode.frames("image", [3])
    assert 2 < 1000 - proxy.failures <= 30
    assert "Cannot reach" in refusal(capsys, ["inspect", bucket, "--config.data.skip_damaged=True"])
    proxy.failures = 0
    assert "does not exist" in refusal(capsys, ["inspect", bucket / "absent"])


def test_a_run_wholly_in_a_bucket_resumes_and_equals_a_local_one(squares, finished, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("VISUOMOTOR_CACHE", str(bucket / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    data, workdir = upload(squares.parent, bucket / "squares"), bucket / "run"

    def killed_before_the_marker(file, target):
        if target.parent.name == "20":
            raise UserError("killed")
        storage.copy_file(file, target)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="killed"):
        patch.setattr(checkpoints, "copy_file", killed_before_the_marker)
        terra_jax.train("terra/debug", data, workdir)
    assert open_run(workdir).latest()[1] == 10

    train(data, workdir)
    assert [row["loss"] for row in read_metrics(workdir)] == [row["loss"] for row in read_metrics(finished)]
    assert_trees_equal(terra_jax.load(str(workdir)).weights.variables, terra_jax.load(finished).weights.variables)
    assert {"report.html", "eval.json", "checkpoints/refine/30/_CHECKPOINT_METADATA"} <= set(
        storage.list_files(workdir)
    )
    assert any(name.startswith("columns/") for name in storage.list_files(bucket / "cache"))
    assert not (workdir / lease.LEASE).exists() and not list(tmp_path.rglob("columns"))

    if str(bucket).startswith("s3"):  # More steps archive the run and begin its second stage again.
        train(data, workdir, steps=40, refine_steps=1)
        assert open_run(workdir / "superseded" / "1").latest()[1] == 30
        assert storage.list_folder(workdir / "checkpoints" / "pretrain")[1] == ["30", "40"]


def test_a_lease_can_be_read_while_it_is_renewed(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.001)
    with lease.locked(bucket):
        assert len({lease._read(bucket) for _ in range(150)}) > 1


def test_one_job_at_a_time_and_a_dead_ones_lease_lapses(squares, bucket, capsys):
    with lease.locked(bucket):
        assert "Another job is writing" in refusal(capsys, train_arguments(squares, bucket))
        lease.require_held(bucket)
    (bucket / lease.LEASE).write_text("a job that was preempted")
    with lease.locked(bucket), pytest.raises(UserError, match="has taken over"):
        for _ in range(3):  # A renewal that is under way may overwrite it once.
            (bucket / lease.LEASE).write_text("a third")
            lease.require_held(bucket)
