"""A one-camera dataset packed as one video and a table, a tenth of its size as JPEGs. The demo's sample is kept so."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import grain
import numpy as np

from visuomotor.data.dataset import Dataset
from visuomotor.data.formats.rlds_writer import Steps, write_rlds
from visuomotor.files import digest

_RATE = 25


def pack(dataset: Dataset, folder: Path, crf: int) -> None:
    """`crf` is x264's quality scale, on which lower is better and larger."""
    folder.mkdir(parents=True, exist_ok=True)
    with av.open(folder / "frames.mp4", "w") as video:
        stream = video.add_stream("libx264", _RATE, {"crf": str(crf), "preset": "slow", "forced-idr": "1"})
        stream.codec_context.height, stream.codec_context.width = dataset.cameras[dataset.camera]
        for episode in dataset:
            for step, image in enumerate(episode.frames(dataset.camera, range(len(episode)))):
                frame = av.VideoFrame.from_ndarray(image, "rgb24")
                if step == 0:  # So that an episode can be decoded alone.
                    frame.pict_type = av.video.frame.PictureType.I
                video.mux(stream.encode(frame))
        video.mux(stream.encode())
    instructions = [episode.instruction for episode in dataset]
    actions = np.concatenate([episode.actions for episode in dataset])
    np.savez_compressed(folder / "steps.npz", starts=dataset.first_steps, actions=actions, instructions=instructions)


def unpack(folder: Path, path: Path) -> Path:
    """Writes the packed episodes as RLDS."""
    with np.load(folder / "steps.npz") as table:
        starts, actions, instructions = table["starts"].tolist(), table["actions"], table["instructions"]

    def episode(number: int) -> Steps:
        start, stop = starts[number : number + 2]
        frames = np.stack(list(itertools.islice(_frames_from(folder / "frames.mp4", start), stop - start)))
        steps = {"observation": {"image": frames}, "action": actions[start:stop]}
        return steps | {"language_instruction": instructions[number]}

    episodes: Any = grain.MapDataset.range(len(instructions)).map(episode)
    return write_rlds(path, episodes, recipe=f"Unpacked from video {digest((folder / 'frames.mp4').read_bytes())}")


def _frames_from(path: Path, keyframe: int) -> Iterator[np.ndarray]:
    with av.open(path) as video:
        stream: Any = video.streams.video[0]
        video.seek(round(keyframe / _RATE / stream.time_base), stream=stream)
        for frame in video.decode(video=0):
            if round(frame.time * _RATE) >= keyframe:
                yield frame.to_ndarray(format="rgb24")
