"""Runs in an environment with only openpi-client: what openpi's LIBERO example does, for the requests in a file."""

import sys

import numpy as np
from openpi_client import action_chunk_broker, image_tools, websocket_client_policy

port, path = sys.argv[1:]
client = websocket_client_policy.WebsocketClientPolicy("127.0.0.1", int(port), api_key="sesame")
with np.load(path) as saved:
    cameras = {key: image_tools.resize_with_pad(saved[key], 224, 224) for key in ("image", "wrist_image")}
    requests = [
        {f"observation/{key}": frames[step] for key, frames in cameras.items()}
        | {"observation/state": state, "prompt": "lift"}
        for step, state in enumerate(saved["state"])
    ]
replies = [client.infer(request) for request in requests]
assert all(reply["policy_timing"]["infer_ms"] <= reply["server_timing"]["infer_ms"] for reply in replies)
broker = action_chunk_broker.ActionChunkBroker(client, client.get_server_metadata()["horizon"])
one_by_one = [broker.infer(requests[0])["actions"] for _ in range(3)]
noise = np.random.default_rng(0).integers(0, 256, (2, 101, 300, 3), np.uint8)
frames = {"unpadded": noise, "padded": image_tools.resize_with_pad(noise, 224, 224)}
np.savez(path, chunks=[reply["actions"] for reply in replies], one_by_one=one_by_one, **frames)
try:
    client.infer({"prompt": "lift"})
except RuntimeError as error:
    print(error)
