"""Follows an object through an episode from clicks, with transformers' SAM 2.

SAM 2 is shown a window that follows the object, not the whole frame. A small object then fills enough of a small
input, which is many times faster than the 1024 pixels that it was trained on.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robointer_jax.annotate.window import Window
from robointer_jax.boxes import around, box_of
from robointer_jax.masks import Mask
from robointer_jax.sheet import Click
from visuomotor.backbones import hub
from visuomotor.data.images import Image
from visuomotor.errors import missing_extra

Frames = Callable[[int], Image]
Tracker = Callable[[Frames, int, Sequence[Click]], Iterator[tuple[int, Mask]]]

_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_LARGEST_INPUT, _LONGEST_MASK_SIDE = 1024, 640
_REMEMBERED = 16  # SAM 2 looks back over no more frames than this.
_SURE, _LOST = 0.7, 0.3  # The predicted IoU above which a frame is remembered, and below which it shows no object.
_SCALES = (1, 0.7, 0.5, 0.35, 0.25, 0.17)  # Of the windows that are tried on a click, in sides of the frame.
_FAVOUR_OF_THE_WHOLE = 0.4  # The power of a mask's area by which its confidence is multiplied.


class Sam:
    """A `Tracker`. A clicked frame is seen at twice the `size` of the others."""

    def __init__(self, name: str, size: int) -> None:
        try:
            import torch  # noqa: F401
            import transformers  # noqa: F401
        except ImportError as error:
            raise missing_extra("Tracking objects needs SAM 2", "annotate") from error
        folder = hub.local_model(hub.find_model(name))
        hub.read_shape(folder, "SAM 2", ("sam2_video",), dict)
        self._follower, self._chooser = _Model(folder, size), _Model(folder, min(2 * size, _LARGEST_INPUT))

    def __call__(self, frames: Frames, length: int, clicks: Sequence[Click]) -> Iterator[tuple[int, Mask]]:
        """Each frame's mask: the clicked frames', then on from the first of them, then back from it."""
        model, windows = self._follower, {}
        session = model.session()
        for frame in sorted({click.frame for click in clicks}):
            image, own = frames(frame), [click for click in clicks if click.frame == frame]
            yield frame, (mask := self._clicked(image, own))
            box = box_of(mask) if mask.any() else around(_points(own))
            windows[frame] = Window.around(box, np.array(mask.shape[::-1]))
            model.show_mask(session, len(windows) - 1, mask, windows[frame])
            model.segment(session, len(windows) - 1, image, windows[frame])

        # The session counts the frames that it remembers. A doubtful one is overwritten, so a mistake cannot grow.
        first, memories = min(windows), session.output_dict_per_obj[0]["non_cond_frame_outputs"]
        for order in (range(first, length), range(first, -1, -1)):
            memories.clear()
            place = len(windows)
            for frame in order:
                if frame in windows:
                    window = windows[frame]
                    continue
                mask = model.segment(session, place, image := frames(frame), window)
                if mask.any() and not window.holds(box_of(mask)):  # The object has outrun the window.
                    mask = model.segment(session, place, image, window := window.following(mask))
                yield frame, (mask := mask & (model.confidence > _LOST))
                window, place = window.following(mask), place + (model.confidence > _SURE and bool(mask.any()))
                memories.pop(place - _REMEMBERED, None)

    def _clicked(self, image: Image, clicks: Sequence[Click]) -> Mask:
        """A click can mean a part or the whole, and SAM 2 takes it for whichever suits the scale that it is shown."""
        model, spanned, size = self._chooser, around(_points(clicks)), np.array(image.shape[1::-1])

        def candidate(window: Window) -> tuple[float, Mask]:
            model.show_clicks(session := model.session(), clicks, window)
            mask = model.segment(session, 0, image, window)
            return model.confidence * mask.mean() ** _FAVOUR_OF_THE_WHOLE * window.holds(box_of(mask)), mask

        windows = (Window.at(spanned.mean(0), scale * size.max() / size) for scale in _SCALES)
        return max((candidate(window) for window in windows if window.holds(spanned)), key=lambda one: one[0])[1]


def _points(clicks: Sequence[Click]) -> np.ndarray:
    return np.array([[click.x, click.y] for click in clicks])


class _Model:
    """SAM 2 at one size of input, for one object."""

    def __init__(self, folder: Path, size: int) -> None:
        import torch
        import transformers

        transformers.utils.logging.disable_progress_bar()
        transformers.utils.logging.set_verbosity_error()  # It warns of old keys in the published config.
        config = transformers.Sam2VideoConfig.from_pretrained(folder)
        config.image_size = config.prompt_encoder_config.image_size = self._size = size
        config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
        config.memory_attention_rope_feat_sizes = [size // 16] * 2
        self._torch, self._sessions = torch, transformers.Sam2VideoInferenceSession
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._network: Any = transformers.Sam2VideoModel.from_pretrained(folder, config=config, use_safetensors=True)
        self._network.to(self._device).eval().mask_decoder.register_forward_hook(self._note_confidence)

    def _note_confidence(self, decoder: Any, inputs: Any, outputs: Any) -> None:
        """The IoU that SAM 2 predicts for its last mask, which the video model does not return."""
        self.confidence = float(outputs[1].max())

    def session(self) -> Any:
        device = self._device
        session = self._sessions(inference_device=device, inference_state_device=device, dtype=self._torch.float32)
        session.obj_id_to_idx(0)
        return session

    def show_clicks(self, session: Any, clicks: Sequence[Click], window: Window) -> None:
        points = (_points(clicks) - window.corner) / window.sides * self._size - 0.5
        labels = self._torch.tensor([[[click.inside for click in clicks]]]).int()
        session.add_point_inputs(
            0, 0, {"point_coords": self._torch.tensor(points)[None, None].float(), "point_labels": labels}
        )
        session.obj_with_new_inputs = [0]

    def show_mask(self, session: Any, frame: int, mask: Mask, window: Window) -> None:
        cropped = window.crop(255 * mask.view(np.uint8), self._size) > 127
        session.add_mask_inputs(0, frame, self._torch.from_numpy(cropped)[None, None])
        session.obj_with_new_inputs = [0]

    def segment(self, session: Any, frame: int, image: Image, window: Window) -> Mask:
        pixels = self._torch.from_numpy((window.crop(image, self._size) / np.float32(255) - _MEAN) / _STD)
        output = self._network(session, frame, pixels.permute(2, 0, 1))
        session.processed_frames.clear()
        session.cache.clear_all()
        shrinking = min(1, _LONGEST_MASK_SIDE / max(image.shape))
        return window.paste(
            output.pred_masks[0, 0].cpu().numpy(), [round(side * shrinking) for side in image.shape[1::-1]]
        )
