"""Bucket servers on loopback, for tests and benchmarks, and a proxy that counts, delays and fails their requests."""

import asyncio
import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

BUCKET = "robots"
MINIO = shutil.which("minio", path=f"{Path(__file__).parents[1] / '.venv-minio' / 'bin'}:{os.environ['PATH']}")
# No client may look for credentials or settings anywhere else.
OFFLINE = {
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "emulated",
    "AWS_SECRET_ACCESS_KEY": "emulated",
    "AWS_DEFAULT_REGION": "us-east-1",
}
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE|PATCH) /")
_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


def endpoint(scheme: str, port: int) -> dict[str, str]:
    """The environment that sends a scheme's requests to a port."""
    return OFFLINE | {"AWS_ENDPOINT_URL" if scheme == "s3" else "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}


@contextlib.contextmanager
def server(scheme: str, folder: Path) -> Iterator[int]:
    """MinIO for `s3` or gcp-storage-emulator for `gs`, with one empty bucket. Yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / BUCKET).mkdir(parents=True)
    if scheme == "s3":
        command, health = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder], "minio/health/cluster"
    else:
        # Its server takes one connection at a time and queues five, which a client that overlaps requests overruns.
        start = "import runpy, socketserver; socketserver.TCPServer.request_queue_size = 512; "
        start += "runpy.run_module('gcp_storage_emulator', run_name='__main__')"
        command = [
            sys.executable,
            "-c",
            start,
            "start",
            "-qM",
            "-H127.0.0.1",
            f"--port={port}",
            "--default-bucket",
            BUCKET,
        ]
        health = f"storage/v1/b/{BUCKET}"
    settings = {
        "MINIO_ROOT_USER": "emulated",
        "MINIO_ROOT_PASSWORD": "emulated",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            _wait_for(f"http://127.0.0.1:{port}/{health}")
            yield port
        finally:
            process.kill()


def fetch(url: str) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as reply:
        return reply.read()


def _wait_for(url: str) -> None:
    for _ in range(600):
        with contextlib.suppress(OSError):
            fetch(url)
            return
        time.sleep(0.1)
    raise TimeoutError(f"The emulator at {url} did not start.")


class Proxy:
    """Passes connections on to a port. Each request waits `delay` seconds, and the next `failures` get a 503."""

    def __init__(self, target: int) -> None:
        self.delay, self.failures, self.requests, self.bytes, self.most_waiting = 0.0, 0, 0, 0, 0
        self._target, self._waiting, loop = target, 0, asyncio.new_event_loop()
        listener = loop.run_until_complete(asyncio.start_server(self._connect, "127.0.0.1", 0, backlog=512))
        self.port = listener.sockets[0].getsockname()[1]
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _connect(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.closing(to_client), contextlib.suppress(OSError):
            origin, to_origin = await asyncio.open_connection("127.0.0.1", self._target, limit=2**20)
            replies = asyncio.create_task(self._reply(origin, to_client))
            with contextlib.closing(to_origin):
                while data := await client.read(2**20):
                    if _REQUEST.match(data) and not await self._admit():
                        to_client.write(_UNAVAILABLE)
                        break
                    to_origin.write(data)
            await replies

    async def _admit(self) -> bool:
        self.requests, self._waiting = self.requests + 1, self._waiting + 1
        self.most_waiting = max(self.most_waiting, self._waiting)
        await asyncio.sleep(self.delay)
        self._waiting, fails, self.failures = self._waiting - 1, self.failures > 0, max(self.failures - 1, 0)
        return not fails

    async def _reply(self, origin: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.closing(to_client), contextlib.suppress(OSError):
            while data := await origin.read(2**20):
                self.bytes += len(data)
                to_client.write(data)
