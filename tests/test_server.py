"""The server's protocol and guards, and the checks on a request, with a policy that only checks and echoes."""

import dataclasses
import http.client
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.helpers import serving
from tests.properties import quick
from visuomotor import UserError
from visuomotor.data.catalog import RECORDS
from visuomotor.data.normalization import ActionRange
from visuomotor.policy import protocol, requests
from visuomotor.policy.client import RemotePolicy
from visuomotor.policy.robot import Robot
from visuomotor.settings import stated

FRAME, STATE = np.arange(12 * 16 * 3, dtype=np.uint8).reshape(12, 16, 3), np.arange(4.0)
REQUEST = {"observation/top": FRAME, "observation/hand": FRAME, "observation/state": STATE, "prompt": "go"}
ROBOT = Robot(
    name="arm",
    cameras=["top", "hand", ""],
    roles={"main": "top", "wrist": "hand"},
    frames={"top": [480, 640], "hand": [480, 640]},
    state_fields={"observation.state": 4},
    state=[("observation.state", 1, 4)],
    state_mean=[0, 0, 0],
    state_spread=[1, 1, 1],
    dimensions=[True] * 7,
    layout={"translation": 3, "rotation": 3, "gripper": 1},
    record=stated(RECORDS["libero_goal"]),
    instruction=None,
    recording=None,
)


class Echo:
    def __init__(self):
        self.metadata, self.entered, self.released = {"name": "echo"}, threading.Event(), threading.Event()

    def infer(self, request):
        parsed = requests.parse_request(request, ROBOT, None)
        if parsed.instruction == "wait":
            self.entered.set()
            assert self.released.wait(30)
        return {"actions": np.tile(parsed.state, (2, 1)), "share": 1 / len(parsed.instruction)}


@pytest.fixture(scope="module")
def server():
    with serving(policy := Echo()) as url:
        yield url, policy


def ask(connection, request):
    connection.send(request if isinstance(request, str | bytes) else protocol.pack(request))
    return reply if isinstance(reply := connection.recv(30), str) else protocol.unpack(reply)


def health(url):
    (connection := http.client.HTTPConnection(url.removeprefix("ws://"), timeout=30)).request("GET", "/healthz")
    return (response := connection.getresponse()).status, response.read()


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({key: value for key, value in REQUEST.items() if "hand" not in key}, "lacks the key 'observation/hand'"),
        ({key: value for key, value in REQUEST.items() if key != "prompt"}, "lacks the key 'prompt'"),
        (
            REQUEST | {"observation/state": STATE[:3]},
            "'observation/state' must be numbers of shape [4], but it is float64 of shape [3]",
        ),
        (
            REQUEST | {"observation/state": np.array([0, 1, np.nan, 0])},
            "'observation/state' has a NaN or an infinity at index 2",
        ),
        (REQUEST | {"observation/state": [0, 1e300, 0, 0]}, "infinity at index 1"),
        (REQUEST | {"observation/top": FRAME[None]}, "'observation/top' must be uint8 of shape [height, width, 3]"),
        (REQUEST | {"observation/top": FRAME / 255}, "it is float64"),
        (REQUEST | {"prompt": "x" * 10_001}, "'prompt' must be text of at most 10,000"),
        (REQUEST | {"prompt": ""}, "The server failed"),
        (REQUEST | {"extra": [[]] * 70_000}, "not msgpack in openpi's form"),
        ({b"__ndarray__": True, b"data": bytes(8), b"dtype": "|O", b"shape": [1]}, "not that of numbers or text"),
        ([REQUEST], "must be a map"),
        (b"\xc1", "not msgpack"),
        ("{}", "must be a binary msgpack frame"),
    ],
)
def test_a_bad_request_is_named_and_other_clients_carry_on(server, request_, message):
    with connect(server[0]) as good, connect(server[0]) as bad:
        assert [protocol.unpack(one.recv()) for one in (good, bad)] == [{"name": "echo"}] * 2
        assert set(ask(good, REQUEST)["server_timing"]) == {"infer_ms"}
        assert message in ask(bad, request_)
        with pytest.raises(ConnectionClosed, match="1011"):
            bad.recv(30)
        reply = ask(good, REQUEST)
        assert set(reply["server_timing"]) == {"infer_ms", "prev_total_ms"}
        np.testing.assert_array_equal(reply["actions"], [[1, 2, 3]] * 2)


def test_clients_connect_while_a_request_is_computed(server):
    url, policy = server
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(RemotePolicy(url).act, [REQUEST | {"prompt": "wait"}])
        assert (
            policy.entered.wait(30) and health(url) == (200, b"OK\n") and RemotePolicy(url).metadata == policy.metadata
        )
        policy.released.set()
        assert slow.result().shape == (1, 2, 3)


def test_the_key_the_size_limit_and_web_pages(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_MESSAGE_BYTES", 10_000)
    with serving(Echo(), api_key="sesame") as url:
        for key in ("", "sesam", "sesame2"):
            with pytest.raises(UserError, match="HTTP 401"):
                RemotePolicy(url, key)
        with pytest.raises(InvalidStatus, match="403"):
            connect(url, origin="https://example.com", additional_headers={"Authorization": "Api-Key sesame"})
        client = RemotePolicy(url, "sesame")
        with pytest.raises(UserError, match="1009"):
            RemotePolicy(url, "sesame").act([REQUEST | {"more": np.zeros(2000)}])
        assert health(url)[0] == 200 and client.act([REQUEST]).shape == (1, 2, 3)
    with pytest.raises(UserError, match="does not answer"):
        client.act([REQUEST])


def test_other_clients_spellings_are_the_same_request():
    padded = np.pad(FRAME, [(2, 2), (0, 0), (0, 0)])
    libero = {"observation/image": padded, "observation/wrist_image": FRAME, "observation/state": STATE.tolist()}
    aloha = {"images": dict.fromkeys(("cam_high", "hand"), padded.transpose(2, 0, 1)), "state": STATE.astype(int)}
    for request in (libero | {"prompt": b"go"}, aloha | {"prompt": np.array("go")}, aloha):
        parsed = requests.parse_request(protocol.unpack(protocol.pack(request)), ROBOT, "go")
        np.testing.assert_equal(tuple(parsed), ([FRAME, FRAME, None], STATE[1:], "go", None))
    assert requests.without_bars(padded + 1, 480, 640).shape == padded.shape
    with pytest.raises(UserError, match="lacks the key 'observation/hand'"):
        requests.parse_request({"observation/image": FRAME}, dataclasses.replace(ROBOT, cameras=["hand"]), "")


def test_libero_gets_its_own_gripper_back():
    chunk = np.array([[0.5] * 6 + [1.0, 0.3], [-1.0] * 8])  # Open, then closed, in a run with a wider robot.
    commands = ROBOT.commands(ActionRange([-2.0] * 6 + [0.0], [2.0] * 6 + [1.0]), chunk)
    np.testing.assert_array_equal(commands, [[1] * 6 + [-1], [-2] * 6 + [1]])


@quick
@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_arrays_survive_the_codec(array):
    np.testing.assert_array_equal(protocol.unpack(protocol.pack({"x": array.T}))["x"], array.T, strict=True)


PLAIN = st.none() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=4) | st.binary(max_size=8)
VALUES = st.recursive(PLAIN | st.sampled_from(["<f4", "|u1", "<U1", "<U0", "f4,f4", "(2,)f4"]), st.lists, max_leaves=4)
ARRAYS = st.fixed_dictionaries(
    {b"__ndarray__": st.just(True)}, optional=dict.fromkeys((b"data", b"dtype", b"shape"), VALUES)
)


@quick
@given(st.sampled_from(sorted(REQUEST)), VALUES | ARRAYS, st.integers(0, 40))
def test_any_message_is_parsed_or_refused(key, value, cut):
    data = msgpack.packb(msgpack.unpackb(protocol.pack(REQUEST)) | {key: value})
    for message in (data, data[: len(data) - cut]):
        try:
            parsed = requests.parse_request(protocol.unpack(message), ROBOT, None)
        except UserError:
            continue
        assert np.isfinite(parsed.state).all() and parsed.frames[0].shape == FRAME.shape
