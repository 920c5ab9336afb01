"""The weights of Wan 2.1's text-to-video transformer, from the layout that diffusers publishes."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from visuomotor.backbones import hub, stored
from visuomotor.backbones.hub import Params
from visuomotor.backbones.stored import Stored
from visuomotor.backbones.wan import PATCH, WanShape
from visuomotor.errors import UserError


@dataclasses.dataclass(frozen=True)
class _Unwoven:
    """Wan turns a head's neighbouring channels together, and our rotary positions turn its halves."""

    stored: Stored
    heads: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.stored[()].reshape(*self.shape[:-1], self.heads, -1, 2).swapaxes(-1, -2).reshape(self.shape)[index]


def find_wan(name: str) -> Path:
    """The transformer or its pipeline, by folder or hub name."""
    return hub.find_part(name, "transformer")


def read_shape(folder: Path) -> WanShape:
    def shape(config: dict[str, Any]) -> WanShape:
        is_plain = not config.get("image_dim") and config["in_channels"] == config["out_channels"]
        if not is_plain or list(config["patch_size"]) != [1, PATCH, PATCH]:
            raise UserError(f"{folder} is not a text-to-video model with patches of 1x2x2. Give a Wan 2.1 T2V.")
        heads, sizes = config["num_attention_heads"], ("ffn_dim", "in_channels", "text_dim", "freq_dim")
        return WanShape(heads * config["attention_head_dim"], config["num_layers"], heads, *(config[k] for k in sizes))

    return hub.read_shape(folder, "Wan 2.1", ("WanTransformer3DModel",), shape)


def open_wan(folder: Path) -> Params:
    """Leaves that are read when they are sliced, so that each device takes its own shard."""
    shape = read_shape(folder)
    params = stored.opened(hub.local_model(folder), layout(shape), {})
    for block in params["encoder"].values():
        for layer in ("query", "key", "query_norm", "key_norm"):
            block[layer] = {name: _Unwoven(leaf, shape.heads) for name, leaf in block[layer].items()}
    return params


def layout(shape: WanShape) -> Params:
    take, width = Stored.take, shape.width
    dense = functools.partial(hub.dense, take)

    def attention(ours: str, name: str) -> Params:
        layers = {"query": "to_q", "key": "to_k", "value": "to_v", "out": "to_out.0"}
        return {ours + layer: dense(f"{name}.{theirs}", width, width) for layer, theirs in layers.items()} | {
            f"{ours}{layer}_norm": hub.norm(take, f"{name}.norm_{layer[0]}", width, bias=False)
            for layer in ("query", "key")
        }

    def block(name: str) -> Params:
        return {
            "table": take(f"{name}.scale_shift_table", 1, 6, width),
            **attention("", f"{name}.attn1"),
            "cross_norm": hub.norm(take, f"{name}.norm2", width),
            **attention("cross_", f"{name}.attn2"),
            "up": dense(f"{name}.ffn.net.0.proj", width, shape.mlp_width),
            "down": dense(f"{name}.ffn.net.2", shape.mlp_width, width),
        }

    patches = take("patch_embedding.weight", width, shape.channels, 1, PATCH, PATCH).transpose(2, 3, 4, 1, 0)
    return {
        "patches": {"kernel": patches.reshape(-1, width), "bias": take("patch_embedding.bias", width)},
        "time_first": dense("condition_embedder.time_embedder.linear_1", shape.time_width, width),
        "time_second": dense("condition_embedder.time_embedder.linear_2", width, width),
        "modulation": dense("condition_embedder.time_proj", width, 6 * width),
        "text_first": dense("condition_embedder.text_embedder.linear_1", shape.text_width, width),
        "text_second": dense("condition_embedder.text_embedder.linear_2", width, width),
        "encoder": {f"block_{number}": block(f"blocks.{number}") for number in range(shape.layers)},
        "table": take("scale_shift_table", 1, 2, width),
        "head": dense("proj_out", width, PATCH**2 * shape.channels),
    }
