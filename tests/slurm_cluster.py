"""A real Slurm of one node, for the launcher's test."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.launch_stand_ins import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def single_node_slurm():
    """Yields the slurm.conf of a cluster on loopback, with two device files standing in for GPUs."""
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name, contextlib.ExitStack() as stack:
        folder, user, host = Path(name), getpass.getuser(), socket.gethostname().partition(".")[0]
        folder.chmod(0o755)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "slurm.conf").write_text(
            f"""
            ClusterName=test
            SlurmctldHost={host}(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmdPort={free_port()}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            AuthInfo=socket={folder}/munge,cred_expire=5
            SlurmUser={user}
            SlurmdUser={user}
            StateSaveLocation={folder}
            SlurmdSpoolDir={folder}
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            SlurmdParameters=config_overrides
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            MpiDefault=none
            GresTypes=gpu
            NodeName={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:2
            PartitionName=all Nodes=ALL Default=YES
            """
        )
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

        def start(*words):
            daemon = subprocess.Popen(words, env=environment, cwd=folder)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def ask(*words):
            return subprocess.run(words, env=environment, capture_output=True, text=True).stdout

        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{flag}={folder / file}" for flag, file in files.items()))
        until((folder / "munge").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: "idle\n" in ask("sinfo", "--format=%T"))
        try:
            yield folder / "slurm.conf"
        finally:
            ask("scancel", "--partition=all")
            until(lambda: not ask("squeue", "--noheader"))
