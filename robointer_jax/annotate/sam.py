"""Follows an object through an episode from clicks, with transformers' SAM 2.

SAM 2 is shown a window that follows the object, not the whole frame. A small object then fills enough of a small
input, and the model's time grows with the square of the input's area.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from robointer_jax.annotation import Box, known
from robointer_jax.boxes import box_of
from robointer_jax.masks import Mask
from robointer_jax.sheet import Click
from visuomotor.backbones import hub
from visuomotor.data.images import Image
from visuomotor.errors import UserError

Frames = Callable[[int], Image]
Tracker = Callable[[Frames, int, Sequence[Click]], Iterator[tuple[int, Mask]]]

_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_LONGEST_MASK_SIDE = 640
_REMEMBERED = 16  # SAM 2 looks back over no more frames than this.
_CONTEXT = 5.0  # The window's side, in sides of the object.
_SMALLEST = 0.35  # And at the least, in sides of the frame.
_WIDENING = 1.15  # For each frame in which the object is lost.
_INERTIA = 0.8


class Window(NamedTuple):
    """In fractions of the frame."""

    corner: Float[np.ndarray, " 2"]
    sides: Float[np.ndarray, " 2"]

    @classmethod
    def at(cls, centre: Float[np.ndarray, " 2"], sides: Float[np.ndarray, " 2"]) -> "Window":
        sides = np.minimum(sides, 1)
        return cls(np.clip(centre - sides / 2, 0, 1 - sides), sides)

    @classmethod
    def around(cls, box: Box, size: Float[np.ndarray, " 2"]) -> "Window":
        side = max(_CONTEXT * ((box[1] - box[0]) * size).max(), _SMALLEST * size.max())
        return cls.at(box.mean(0), side / size)

    def following(self, mask: Mask) -> "Window":
        if (box := known(box_of(mask))) is None:
            return self.at(self.corner + self.sides / 2, self.sides * _WIDENING)
        wanted = self.around(box, np.array(mask.shape[::-1]))
        return self.at(box.mean(0), _INERTIA * self.sides + (1 - _INERTIA) * wanted.sides)

    def transform(self, frame: Sequence[int], side: int) -> Float[np.ndarray, "2 3"]:
        """From a pixel of a square image of the window to a pixel of a frame with this width and height."""
        scale = self.sides * frame / side
        return np.c_[np.diag(scale), self.corner * frame + (scale - 1) / 2]


_WHOLE = Window(np.zeros(2), np.ones(2))


class Sam:
    """A `Tracker`."""

    def __init__(self, name: str, size: int) -> None:
        try:
            import torch
            import transformers
        except ImportError as error:
            raise UserError('Tracking objects needs SAM 2. In the checkout, run: pip install ".[annotate]"') from error
        folder = hub.local_model(hub.find_model(name))
        hub.read_shape(folder, "SAM 2", ("sam2_video",), dict)
        transformers.utils.logging.disable_progress_bar()
        config = transformers.Sam2VideoConfig.from_pretrained(folder)
        config.image_size = config.prompt_encoder_config.image_size = self._size = size
        config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
        config.memory_attention_rope_feat_sizes = [size // 16] * 2
        self._torch, self._sessions = torch, transformers.Sam2VideoInferenceSession
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        model: Any = transformers.Sam2VideoModel.from_pretrained(folder, config=config, use_safetensors=True)
        self._model = model.to(self._device).eval()

    def __call__(self, frames: Frames, length: int, clicks: Sequence[Click]) -> Iterator[tuple[int, Mask]]:
        """Each frame's mask: the clicked frames', then on from the first of them, then back from it."""
        session, windows = self._session(), {}
        for frame in sorted({click.frame for click in clicks}):
            image, own = frames(frame), [click for click in clicks if click.frame == frame]
            rough = box_of(self._segment(self._session(), frame, image, _WHOLE, own))
            corners = np.r_[[[click.x, click.y] for click in own], rough]
            box = np.array([np.nanmin(corners, 0), np.nanmax(corners, 0)])
            windows[frame] = Window.around(box, np.array(image.shape[1::-1]))
            yield frame, self._segment(session, frame, image, windows[frame], own)

        first, memories = min(windows), session.output_dict_per_obj[0]["non_cond_frame_outputs"]
        for direction, order in ((1, range(first, length)), (-1, range(first, -1, -1))):
            memories.clear()
            for frame in order:
                if frame in windows:
                    window = windows[frame]
                    continue
                mask = self._segment(session, frame, frames(frame), window, reverse=direction < 0)
                window = window.following(mask)
                memories.pop(frame - direction * _REMEMBERED, None)
                yield frame, mask

    def _session(self) -> Any:
        session = self._sessions(inference_device=self._device, inference_state_device=self._device)
        session.dtype = self._torch.float32
        session.obj_id_to_idx(0)
        return session

    def _segment(
        self,
        session: Any,
        frame: int,
        image: Image,
        window: Window,
        clicks: Sequence[Click] = (),
        reverse: bool = False,
    ) -> Mask:
        torch, size = self._torch, np.array(image.shape[1::-1])
        if clicks:
            points = (np.array([[click.x, click.y] for click in clicks]) - window.corner) / window.sides * self._size
            labels = torch.tensor([[[click.inside for click in clicks]]], dtype=torch.int32)
            coordinates = torch.tensor(points - 0.5, dtype=torch.float32)[None, None]
            session.add_point_inputs(0, frame, {"point_coords": coordinates, "point_labels": labels})
            session.obj_with_new_inputs = [0]
        pixels = torch.from_numpy((_cropped(image, window, self._size) / np.float32(255) - _MEAN) / _STD)
        output = self._model(session, frame, pixels.permute(2, 0, 1), reverse)
        session.processed_frames.clear()
        logits = output.pred_masks[0, 0].cpu().numpy()
        size = (size * min(1, _LONGEST_MASK_SIDE / size.max())).round().astype(int).tolist()
        return cv2.warpAffine(logits, window.transform(size, len(logits)), size, borderValue=(-32,)) > 0


def _cropped(image: Image, window: Window, side: int) -> Image:
    while (window.sides * image.shape[1::-1]).min() >= 2 * side:  # So that fine texture does not alias.
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    transform, flags = window.transform(image.shape[1::-1], side), cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, transform, (side, side), flags=flags, borderMode=cv2.BORDER_REPLICATE)
