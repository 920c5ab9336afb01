"""A job of several real processes on loopback, each with a disk of its own, like a pod's hosts."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any


class Job:
    def __init__(
        self,
        arguments: Sequence[Any],
        disks: Path,
        hosts: int = 1,
        devices: int = 1,
        env: Callable[[int], Mapping[str, str]] = lambda host: {},
    ) -> None:
        """Runs `python ARGUMENTS` on each host, with `devices` CPU devices. `env` adds to a host's environment."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        self.processes, self._logs = [], []
        for host in range(hosts):
            (disk := disks / f"host{host}").mkdir(parents=True, exist_ok=True)
            own = {
                "XDG_CACHE_HOME": str(disk),
                "TMPDIR": str(disk),
                "VISUOMOTOR_CACHE": "",
                "JAX_NUM_CPU_DEVICES": str(devices),
            }
            own |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": str(hosts), "JAX_PROCESS_ID": str(host)}
            self._logs.append(disk / "log")
            with self._logs[-1].open("w") as log:
                command = [sys.executable, *map(str, arguments)]
                self.processes.append(
                    subprocess.Popen(command, env=os.environ | own | dict(env(host)), stdout=log, stderr=log)
                )

    def log(self, host: int = 0) -> str:
        return self._logs[host].read_text()

    def until(self, condition: Callable[[], Any], seconds: float = 600) -> bool:
        """Whether the condition came true before a host ended."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and all(process.poll() is None for process in self.processes):
            if condition():
                return True
            time.sleep(0.005)
        return False

    def wait(self, seconds: float = 600) -> list[int]:
        """Each host's exit code."""
        deadline = time.monotonic() + seconds
        try:
            return [process.wait(max(deadline - time.monotonic(), 0)) for process in self.processes]
        finally:
            self.kill()

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
