"""The launchers' scripts really run, against stand-ins for the schedulers and the trainer, and under a real Slurm."""

import argparse
import contextlib
import dataclasses
import functools
import io
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.launch_stand_ins import STAND_INS, TRAINER, UTILITIES, World, until
from tests.properties import quick
from tests.slurm_cluster import single_node_slurm
from visuomotor import UserError, load_config
from visuomotor.hardware import parse_devices
from visuomotor.launch import command, gke, slurm, tpu, wheels
from visuomotor.launch.arguments import add_arguments
from visuomotor.launch.job import make_job

CLOUD = ["--data=gs://b/data", "--workdir=gs://b/run", "--devices=v5e-8", "--zone=us-west4-a", "--name=job"]
ARGUMENTS = {
    "tpu": [*CLOUD, "--slices=2"],
    "gke": [*CLOUD, "--cluster=mine", "--image=mine/visuomotor:1"],
    "slurm": ["--data=gs://b/data", "--workdir=run", "--devices=h100-2", "--name=job"],
}
AWKWARD = "a  b 'c' \"d\" $(VISUOMOTOR_DEVICES) $$ `id` \\n\r\nEND\n#SBATCH %j 100% {folder} # @settings é\t!*"


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    world = World(tmp_path)
    (tmp_path / "bin").mkdir()
    world.add("visuomotor", TRAINER)
    world.plan()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORLD", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("VISUOMOTOR_CACHE")
    monkeypatch.setattr(slurm, "sys", argparse.Namespace(executable=str(tmp_path / "bin" / "visuomotor")))
    return world


@pytest.fixture
def world(trainer, monkeypatch):
    """The PATH holds nothing else, so no test can reach a real scheduler."""
    for name, text in STAND_INS.items():
        trainer.add(name, text)
    for name in UTILITIES.split():
        (trainer.folder / "bin" / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(trainer.folder / "bin"))
    monkeypatch.setattr(wheels, "pack_installed", packed)
    monkeypatch.setattr(wheels, "constraints", pins)
    yield trainer
    for host in trainer.folder.glob("host?"):  # Which ends what was left running on it.
        shutil.rmtree(host)


packed, pins = functools.cache(wheels.pack_installed), functools.cache(wheels.constraints)


def launch(scheduler, *words, config="terra/small", **overrides):
    add_arguments(parser := argparse.ArgumentParser())
    command.launch(overrides=overrides, **vars(parser.parse_args([scheduler, config, *ARGUMENTS[scheduler], *words])))


def start_pod(line):
    """Does to a command what xpk and Kubernetes do: a line of YAML, with variables expanded, in a subshell."""
    assert line.isascii() and line.isprintable()
    expanded = re.sub(r"\$\$|\$\([A-Z_]+\)", "$", line)
    wrapper = f"trap 'kill $!' TERM; ({expanded}) & until wait $!; code=$?; ! kill -0 $!; do :; done; exit $code"
    return subprocess.Popen(["bash", "-c", wrapper], env=os.environ | {"TASK": "0", "VISUOMOTOR_CACHE": ""})


def finish(scheduler, world):
    if scheduler == "gke":
        assert start_pod(world.words("calls")[-1].removeprefix("--command=")).wait() == 0


texts = st.text(
    st.sampled_from(AWKWARD) | st.characters(exclude_characters="\0", exclude_categories=["Cs"]), min_size=1
)


@pytest.mark.parametrize("scheduler", ARGUMENTS)
def test_words_arrive_unchanged(world, scheduler):
    base = make_job("terra/small", {}, [], "gs://b/run", parse_devices("v5e-8"), 2, "job", 0, [])
    build = {
        "tpu": lambda job: tpu.submission(job, "us-west4-a", None, False, [], 5),
        "gke": lambda job: gke.submission(job, "us-west4-a", None, "mine", "image", 5),
        "slurm": lambda job: slurm.submission(
            dataclasses.replace(job, pod=parse_devices("h100-8")), None, None, 8, 1, 5
        ),
    }[scheduler]

    @settings(quick, max_examples=5 if scheduler == "tpu" else 20)
    @given(texts, texts)
    @example(AWKWARD, AWKWARD)
    @example("\udcff", "")
    def check(path, value):
        url = f"gs://b/{path}"
        submission = build(dataclasses.replace(base, data=[url], workdir=url, cache=url, overrides={path: value}))
        assert not any("\r" in text for text in submission.scripts.values()) and command._submit(submission) == 0
        finish(scheduler, world)
        expected = ["train", "terra/small", f"--data={url}", f"--workdir={url}", f"--config.{path}={value}"]
        assert world.words() == ["16", url, *expected]

    check()


@pytest.mark.parametrize("scheduler", ARGUMENTS)
def test_a_config_file_travels_without_what_it_reads(world, scheduler):
    Path("camera.txt").write_bytes(f'{AWKWARD}"""\\'.encode())
    Path("my recipe.py").write_text(
        "import pathlib, numpy, visuomotor\n"
        "def get_config():\n"
        "    config = visuomotor.load_config('terra/small', {'optimizer.learning_rate': numpy.float64(0.5)})\n"
        "    config.data.camera = pathlib.Path('camera.txt').read_bytes().decode()\n"
        "    return config\n"
    )
    overrides = {"steps": "7", "data.action": AWKWARD}
    expected = load_config("my recipe.py", overrides).to_dict()
    launch(scheduler, config="my recipe.py", **overrides)
    Path("camera.txt").unlink()
    finish(scheduler, world)
    assert world.words()[-2:] == ["--config.steps=7", f"--config.data.action={AWKWARD}"]
    assert load_config("task0.py", overrides).to_dict() == expected


@pytest.mark.parametrize("scheduler", ARGUMENTS)
def test_a_dry_run_prints_what_would_run(world, scheduler, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush-hush")
    words = ["--env=HF_TOKEN"] if scheduler == "tpu" else []
    launch(scheduler, "--dry-run", *words)
    printed = capsys.readouterr().out
    assert not world.read("calls") and "hush-hush" not in printed

    def submit(submission):
        assert all(text in printed for text in submission.scripts.values())
        echoed = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {printed.splitlines()[-1]}"], text=True)
        assert echoed.split("\0")[:-1] == [word.replace("{folder}", "FOLDER") for word in submission.command]
        print("compared")

    monkeypatch.setattr(command, "_submit", submit)
    launch(scheduler, *words)
    assert capsys.readouterr().out == "compared\n"


@pytest.mark.parametrize(
    ("scheduler", "words", "overrides", "message"),
    [
        ("tpu", [], {"stepz": "1"}, "Did you mean 'steps'"),
        ("gke", [], {"model.width": "wide"}, "model.width"),
        ("slurm", [], {"system": "other"}, "Set it to one of"),
        ("tpu", [], {"batch_size": "24"}, "multiple of 16"),
        ("slurm", [], {"mesh.fsdp": "4"}, "mesh.fsdp"),
        ("tpu", ["--workdir=run"], {}, "cannot share"),
        ("gke", ["--workdir=/mnt/run"], {}, "cannot share"),
        ("gke", ["--data=/data"], {}, "--data is /data"),
        ("tpu", [], {"init_from": "earlier"}, "init_from is earlier"),
        ("tpu", [], {"features.backbone": "./dino"}, "features.backbone is ./dino"),
        ("slurm", ["--workdir="], {}, "empty path"),
        ("slurm", ["--data=ftp://a/b"], {}, "URL that cannot be read"),
        ("tpu", ["--devices=h100-8"], {}, "launch slurm"),
        ("slurm", ["--devices=v5e-8"], {}, "launch tpu"),
        ("gke", ["--devices=v5e-4"], {}, "v5e-8 or more"),
        ("gke", ["--devices=v5e-2"], {}, "No v5e slice"),
        ("slurm", ["--devices=h100-12"], {"batch_size": "24"}, "--gpus-per-node"),
        ("slurm", ["--time=6"], {}, "leaves nothing"),
        ("slurm", ["--time=5:30"], {}, "leaves nothing"),
        ("slurm", ["--time=2h"], {}, "Give MINUTES"),
        ("slurm", ["--name=100% mine"], {}, "lower-case"),
        ("slurm", ["--flag=qos"], {}, "as one word"),
        ("slurm", ["--max-restarts=-1"], {}, "--max-restarts"),
        ("tpu", ["--slices=0"], {}, "--slices"),
        ("tpu", ["--zone=us-west4"], {}, "Give a zone"),
        ("gke", ["--project=My Project"], {}, "project's ID"),
        ("gke", ["--image=my image"], {}, "--image"),
        ("gke", ["--cluster=My cluster"], {}, "--cluster"),
        ("tpu", ["--env=NOT_SET"], {}, "not set"),
        ("tpu", ["--env=HF_TOKEN=hush"], {}, "only a variable's name"),
        ("gke", ["--flag=--env=WANDB_API_KEY=hush"], {}, "WANDB_API_KEY in a command line"),
    ],
)
def test_mistakes_are_refused_before_anything_is_submitted(world, scheduler, words, overrides, message):
    with pytest.raises(UserError, match=message) as refusal:
        launch(scheduler, *words, **overrides)
    assert not world.read("calls") and "hush" not in str(refusal.value)


@pytest.mark.parametrize("key", ["tokenizer", "target.vae", "backbone.model"])
def test_a_policys_other_models_must_be_within_the_hosts_reach(world, key):
    with pytest.raises(UserError, match=f"{key} is ./model, which the hosts cannot see"):
        launch("tpu", config="uvt/adapter", **{"tokenizer": "owner/name", key: "./model"})


@pytest.mark.parametrize("key", ["vae", "text.model", "model.pretrained", "annotations.masks"])
def test_a_world_models_parts_must_be_too(world, key):
    with pytest.raises(UserError, match=f"{key} is ./model, which the hosts cannot see"):
        launch("tpu", config="world/1_3b", **{"mesh.fsdp": 1, "eval.lpips": "", key: "./model"})


def test_a_tasks_file_must_be_installed_on_the_hosts(world, tmp_path):
    (config := tmp_path / "own.py").write_text("from visuomotor import *\nget_config = lambda: task_config('a.py:A')")
    with pytest.raises(UserError, match=r"task is in a\.py.*MODULE:NAME"):
        launch("tpu", config=str(config))


def test_a_missing_or_failing_program_is_named(world):
    world.add("xpk", "exit 3")
    with pytest.raises(UserError, match="job ended with code 3"):
        launch("gke")
    Path("bin/xpk").unlink()
    with pytest.raises(UserError, match="xpk is not on the PATH"):
        launch("gke")


def test_default_names_suit_every_scheduler_and_tell_runs_apart():
    workdirs = ["gs://a/run", "gs://b/run", f"gs://a/{AWKWARD}", "gs://a/2027", "gs://a/" + "long-" * 20, "gs://a/run/"]
    names = [make_job("terra/small", {}, [], path, parse_devices("v5e-8"), 1, None, 0, []).name for path in workdirs]
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,26}[a-z0-9]", name) for name in names)
    assert len(set(names)) == 5 and names[0] == names[-1]


@pytest.mark.parametrize(
    ("words", "kept"), [(["--devices=v5e-16"], False), ([], True), (["--slices=2", "--flag=--storage=disk"], True)]
)
def test_a_local_cache_is_passed_on_only_if_all_hosts_can_see_it(world, monkeypatch, words, kept):
    monkeypatch.setenv("VISUOMOTOR_CACHE", "/mnt/cache")
    launch("gke", *words)
    finish("gke", world)
    assert world.words()[1] == "/mnt/cache" * kept


def test_gke_restarts_and_lets_the_trainer_save(world):
    world.plan("wait")
    launch("gke", "--devices=v5p-32", "--slices=2", "--grace=99", "--max-restarts=4")
    *flags, line = world.words("calls")
    assert {"--tpu-type=v5p-32", "--num-slices=2", "--termination-grace-period-seconds=99", "--max-restarts=4"} < {
        *flags
    }
    pod = start_pod(line.removeprefix("--command="))
    world.await_files("task0.waits")
    pod.terminate()
    assert pod.wait(20) == 143 and world.count("task0.saves") == 1 and world.words()[0] == "32"


@pytest.mark.parametrize(
    ("plan", "state", "starts", "code"),
    [
        (["143 143", "42 137", "0 0"], "RUNNING None", 3, 0),
        (["143 143"] * 5, "RUNNING None", 3, 1),
        (["1 42"], "RUNNING None", 1, 1),
        (["2 2"], "RUNNING None", 1, 1),
        (["130 143"], "RUNNING None", 1, 1),
        (["143 143"], "COMPLETING None", 1, 143),
        (["143 143"], "COMPLETING TimeLimit", 2, 0),
    ],
)
def test_slurm_requeues_only_what_can_go_on(world, plan, state, starts, code):
    world.plan(*plan)
    Path("state").write_text(state)
    launch("slurm", "--max-restarts=2")
    assert (world.count("task0.starts"), int(world.read("code"))) == (starts, code)


def test_slurm_asks_for_a_task_for_each_gpu(world):
    launch("slurm", "--devices=h100-16", "--gpus-per-node=4", "--time=1-0", "--flag=--qos=long")
    expected = {"--nodes=4", "--ntasks-per-node=4", "--gres=gpu:4", "--signal=TERM@300", "--time=1-0", "--qos=long"}
    assert expected < set(world.read("calls").split()) and world.words()[0] == "16"


@pytest.mark.parametrize(
    ("plan", "pods", "starts", "message"),
    [
        (["0 0"], 1, 1, None),
        (["137 42", "0 0"], 1, 2, None),
        (["143 preempt", "0 0"], 2, 2, None),
        (["42 42"] * 5, 1, 3, "giving up after 2 restarts"),
        (["42 1"], 1, 1, "the trainer does 1"),
        (["130 143"], 1, 1, "the trainer does 130"),
    ],
)
def test_a_tpu_run_restarts_and_always_deletes_its_pod(world, capfd, plan, pods, starts, message):
    world.plan(*plan)
    with pytest.raises((UserError, KeyboardInterrupt)) if message else contextlib.nullcontext():
        launch("tpu", "--spot", "--max-restarts=2")
    assert world.changes() == ["create", "delete"] * pods and world.count("task1.starts") == starts
    assert "--node-count=2 --node-prefix=job --accelerator-type=v5litepod-8" in world.read("calls")
    assert "--spot" in world.read("calls") and (message or "") in "".join(capfd.readouterr())


def test_one_tpu_hosts_failure_stops_the_others_before_the_restart(world):
    world.plan("wait 137", "0 0")
    world.add("visuomotor", "[[ $TASK == 0 ]] || until [[ -f $WORLD/task0.waits ]]; do sleep 1; done" + TRAINER)
    launch("tpu")
    assert (world.count("task0.saves"), world.count("task0.starts")) == (1, 2)


def test_secrets_reach_tpu_hosts_in_a_file(world, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_API_KEY", f"hush{AWKWARD}")
    launch("tpu", "--env=WANDB_API_KEY")
    assert world.read("task1.key") == f"hush{AWKWARD}"
    assert "hush" not in world.read("calls") + "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("file", "text", "changes", "message"),
    [
        ("state", "ACTIVE", [], "job exists already"),
        ("failing", "list", [], ""),
        ("failing", "create", ["create", "delete"], ""),
        ("failing", "scp", ["create", "delete"], "could not be set up"),
        ("no-packages", "", ["create", "delete"], "no such package"),
        ("failing", "delete", ["create"] + ["delete"] * 20, "MAY STILL BE BILLED"),
    ],
)
def test_a_tpu_launch_that_fails_deletes_only_its_own(world, capfd, file, text, changes, message):
    Path(file).write_text(text)
    with pytest.raises(UserError, match="ended with code 1"):
        launch("tpu")
    assert world.changes() == changes and message in "".join(capfd.readouterr())


def test_stopping_a_tpu_launch_saves_and_deletes(world):
    world.plan("wait wait")
    signaller = f"until [[ -f task0.waits && -f task1.waits ]]; do sleep 1; done; kill -s TERM {os.getpid()}"
    before, stopper = signal.getsignal(signal.SIGTERM), subprocess.Popen(["bash", "-c", signaller])
    try:
        with pytest.raises(UserError, match="ended with code 143"):
            launch("tpu")
    finally:
        stopper.kill()
        stopper.wait()
    assert (world.count("task0.saves"), world.count("task1.saves"), world.changes()) == (1, 1, ["create", "delete"])
    assert signal.getsignal(signal.SIGTERM) == before


def test_an_idle_tpu_host_deletes_the_pod_once_the_launcher_is_silent(world):
    Path("failing").write_text("delete")
    with pytest.raises(UserError):
        launch("tpu")
    assert not world.read("from-host")
    os.utime("host0/visuomotor-job/heard", (0, time.time() - 31 * 60))
    until(lambda: world.read("from-host"))
    assert "queued-resources delete job --zone=us-west4-a --force" in world.read("from-host")


def test_the_wheel_for_tpu_hosts_installs_and_runs(tmp_path):
    [(name, data)] = packed().items()
    (tmp_path / name).write_bytes(data)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--isolated",
        "--disable-pip-version-check",
        "--no-index",
        "--no-deps",
    ]
    subprocess.run([*pip, "--quiet", "--no-compile", "--target=site", name], cwd=tmp_path, check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert (
        "terra/small"
        in subprocess.check_output([tmp_path / "site/bin/visuomotor", "presets"], env=environment).decode()
    )
    wheel = zipfile.ZipFile(io.BytesIO(data))
    assert {"terra_jax/config.py", "visuomotor_configs/terra/small.py", "visuomotor_launch/tpu.sh"} < {
        *wheel.namelist()
    }
    metadata = next((tmp_path / "site").glob("*.dist-info/METADATA")).read_text()
    assert re.search(r"Requires-Dist: jax\[tpu\].*extra == .tpu.", metadata)
    assert re.search(r"^jax==\d", pins(), re.MULTILINE) and "visuomotor" not in pins()


def test_a_real_slurm_job_is_signalled_requeued_and_finishes(trainer, monkeypatch):
    daemons = all(map(shutil.which, ("munged", "slurmctld", "slurmd")))
    # Slurm's daemons bind to the address of the host's name.
    if not (daemons and os.geteuid() == 0 and socket.gethostbyname(socket.gethostname()).startswith("127.")):
        reason = "needs root, slurm-wlm, and a host name that resolves to loopback"
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)

    def state(job):
        words = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T"]
        return subprocess.check_output(words, text=True).strip()

    def signal_when_waiting(job, *flags):
        trainer.await_files("task0.waits", "task1.waits")
        for file in trainer.folder.glob("*.waits"):
            file.unlink()
        subprocess.run(["scancel", *flags, job], check=True)

    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SCANCEL_", "SQUEUE_"))]:
        monkeypatch.delenv(name)
    with single_node_slurm() as config:
        monkeypatch.setenv("SLURM_CONF", str(config))
        trainer.plan("wait wait", "0 0", "wait wait")
        launch("slurm", **{"data.camera": AWKWARD})
        signal_when_waiting("1", "--signal=TERM")  # As at the time limit, and at a preemption.
        until(lambda: state(1) == "COMPLETED")
        assert [trainer.count(f"task{task}.{event}") for event in ("saves", "starts") for task in (0, 1)] == [
            1,
            1,
            2,
            2,
        ]
        assert trainer.words("task1.words")[-1] == f"--config.data.camera={AWKWARD}"
        assert re.search("does wait.*Restart 1 of 50.*does 0", trainer.read("job-1.log"), re.DOTALL)

        launch("slurm")
        signal_when_waiting("2")
        until(lambda: state(2) not in ("RUNNING", "COMPLETING"))
        assert (state(2), trainer.count("task0.saves"), trainer.count("task1.saves")) == ("CANCELLED", 2, 2)
