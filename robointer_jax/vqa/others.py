"""Where2Place, RoboRefIt and RoboVQA, from their published layouts, each with its own metric."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic

from robointer_jax import boxes
from robointer_jax.vqa import answers, metrics
from robointer_jax.vqa.coordinates import LLAVA, require_form, units_of
from robointer_jax.vqa.scoring import means, require_asked
from robointer_jax.vqa.tasks import Kind, Task
from visuomotor.data import images
from visuomotor.data.images import Image
from visuomotor.errors import Damaged, UserError, first_fault
from visuomotor.storage import PathLike, any_path, list_folder

_BOX, _POINTS, _DECISION = (Task("", "", kind) for kind in (Kind.BOX, Kind.TRACE, Kind.DECIDE))
_NUMBER = r"\s*([-+]?\d{1,9}(?:\.\d*)?)\s*"
_TUPLE = re.compile(rf"\({_NUMBER},{_NUMBER}(?:,{_NUMBER},{_NUMBER})?\)")
_EXCHANGE = re.compile(r"([^>]*)>(.*?)<PRED>\s*A:(.*)", re.DOTALL)
_TAG = re.compile(r"</?PRED[:\w]*>")
_FRAMES, _ENOUGH_OVERLAP = 8, 0.5


class Exercise(NamedTuple):
    id: str
    group: str
    prompt: str
    images: Callable[[], list[Image]]
    score: Callable[[str], dict[str, float]]


def read_benchmark(path: PathLike, split: str = "", form: str = "origin") -> Iterator[Exercise]:
    """The benchmark is told by its files. Without a `split`: Where2Place's points, testA, or RoboVQA's val."""
    folder = any_path(path)
    require_form(form)
    files, folders = list_folder(folder)
    folder, folders = (
        (inner, list_folder(inner)[1]) if (inner := folder / "final_dataset").name in folders else (folder, folders)
    )
    kinds: list[tuple[Any, list[str], str]] = [
        (_where2place, [name for name in ("point", "bbox") if f"{name}_questions.jsonl" in files], "point"),
        (_roborefit, [name for name in folders if (folder / name / f"roborefit_{name}.json").exists()], "testA"),
        (_robovqa, sorted({*list_folder(folder / "json")[1], *list_folder(folder / "tfrecord")[1]}), "val"),
    ]
    for read, splits, usual in kinds:
        if splits and (split or usual) not in splits:
            raise UserError(f"{folder} has no split '{split or usual}'. --split may be: {', '.join(splits)}.")
        if splits:
            return read(folder, split or usual, form)
    raise UserError(
        f"{folder} is not RoboInter-VQA, Where2Place, RoboRefIt or RoboVQA. docs/planner.md has their layouts."
    )


def score_benchmark(exercises: Iterable[Exercise], given: Mapping[str, str]) -> dict[str, dict[str, float]]:
    """A row for each group of questions, and `all`. An answer that is missing is malformed."""
    found, asked = collections.defaultdict(list), set()
    for exercise in exercises:
        if exercise.id in asked:
            raise UserError(f"Several questions have the id {exercise.id:.200}. Restore the benchmark's files.")
        asked.add(exercise.id)
        scores = exercise.score(given.get(exercise.id, ""))
        for row in {exercise.group, "all"}:
            found[row].append(scores)
    require_asked(given, asked)
    return {row: means(found[row]) for row in sorted(found, key=lambda row: (row == "all", row))}


class _Spot(pydantic.BaseModel, coerce_numbers_to_str=True):
    question_id: str
    image: str
    text: str
    category: str = "all"


class _Reference(pydantic.BaseModel):
    text: str
    bbox: tuple[float, float, float, float]
    rgb_path: str


class _Clip(pydantic.BaseModel, coerce_numbers_to_str=True):
    uid: str
    text: str
    video: str


def _records(file: Path, kind: Any, is_list: bool = False) -> Iterator[Any]:
    text, adapter = file.read_text(encoding="utf-8-sig", errors="replace"), pydantic.TypeAdapter(list[kind])
    for number, line in enumerate([text] if is_list else text.split("\n"), 1):
        try:
            yield from adapter.validate_json(line if is_list else f"[{line}]")
        except pydantic.ValidationError as error:
            place = file if is_list else f"Line {number} of {file}"
            raise UserError(f"{place} is malformed: {first_fault(error, not is_list)}. Restore it.") from error


def _within(folder: Path, name: str) -> Path:
    if (name := name.replace("\\", "/")).startswith("/") or ".." in name.split("/"):
        raise UserError(f"A question in {folder} names a file outside it, {name:.200}. Restore the benchmark's files.")
    return folder / name


def _pictures(*files: Path) -> list[Image]:
    return list(map(images.read_image, files))


def _where2place(folder: Path, split: str, form: str) -> Iterator[Exercise]:
    def score(file: Path, answer: str) -> dict[str, float]:
        """The mean of the mask over the answer's points, or over its boxes' pixels. Outside the image it is 0."""
        mask = images.read_image(file)[..., 0] / 255
        size, hits, count = (mask.shape[1], mask.shape[0]), 0.0, 0
        tuples = [[number for number in one if number] for one in _TUPLE.findall(answer[: answers.MAX_CHARACTERS])]
        # As in the authors' scorer, a decimal point makes a tuple fractions.
        shapes = [
            (np.array(one, float), LLAVA if "." in "".join(one) else form.replace(LLAVA, "origin")) for one in tuples
        ]
        if not shapes and (said := answers.parse(_BOX if split == "bbox" else _POINTS, answer)) is not None:
            shapes = [(np.ravel(one), form) for one in ([said] if split == "bbox" else said)]
        for numbers, own in shapes:
            x, y, *corner = (numbers.reshape(-1, 2) * size / units_of(own, size)).astype(int).ravel().tolist()
            right, bottom = corner or (x + 1, y + 1)
            covered = mask[max(y, 0) : max(bottom, 0), max(x, 0) : max(right, 0)]
            hits, count = hits + covered.sum(), count + (covered.size if corner else 1)
        return {"accuracy": hits / max(count, 1), "malformed": float(not shapes)}

    for spot in _records(folder / f"{split}_questions.jsonl", _Spot):
        picture, mask = (_within(folder / kind, spot.image) for kind in ("images", "masks"))
        own = functools.partial(_pictures, picture), functools.partial(score, mask)
        yield Exercise(spot.question_id, spot.category, spot.text, *own)


def _roborefit(folder: Path, split: str, form: str) -> Iterator[Exercise]:
    def score(file: Path, truth: np.ndarray, answer: str) -> dict[str, float]:
        said: Any = answers.parse(_BOX, answer)
        with images.opened_image(file) as image:
            iou = 0.0 if said is None else float(boxes.iou(said * image.size / units_of(form, image.size), truth))
        return {"accuracy": float(iou > _ENOUGH_OVERLAP), "iou": iou, "malformed": float(said is None)}

    units = "fractions of the image" if form == LLAVA else "pixels"
    ending = f'Where is the object that it means? Answer as {{"current_bbox": [[x1, y1], [x2, y2]]}}, in {units}.'
    for number, one in enumerate(_records(folder / split / f"roborefit_{split}.json", _Reference, is_list=True)):
        file = _within(folder, re.split(r"final_dataset[\\/]+", one.rgb_path)[-1])
        own = functools.partial(_pictures, file), functools.partial(score, file, np.reshape(one.bbox, (2, 2)))
        yield Exercise(str(number), "all", f'The instruction is: "{one.text}". {ending}', *own)


def _robovqa(folder: Path, split: str, form: str) -> Iterator[Exercise]:
    def score(truth: str, answer: str) -> dict[str, float]:
        said, decision = answer.strip().removeprefix("A:").strip(), answers.parse(_DECISION, truth)
        if decision:
            said = str(answers.parse(_DECISION, said) or "")
        found = {"bleu": 100 * metrics.bleu(said, truth) if said else 0.0, "malformed": float(not said)}
        return found | ({"accuracy": float(said == decision)} if decision else {})

    for name, text, frames in (_filmed if (folder / "json" / split).is_dir() else _recorded)(folder, split):
        for number, block in enumerate(text.split("<task:")[1:]):
            if not (match := _EXCHANGE.match(block)) or not (truth := _TAG.sub("", match[3]).strip()):
                raise UserError(
                    f"Question {number} of {name:.200} in {folder} has no answer. Restore the benchmark's files."
                )
            group = re.sub(":(True|False)$", "", match[1])
            yield Exercise(f"{name}/{number}", group, match[2].strip(), frames, functools.partial(score, truth))


def _some(frames: Any) -> list[Any]:
    return [frames[number] for number in np.unique(np.linspace(0, len(frames) - 1, _FRAMES).round().astype(int))]


def _filmed(folder: Path, split: str) -> Iterator[tuple[str, str, Callable[[], list[Image]]]]:
    import av

    @functools.lru_cache(1)
    def frames(path: Path) -> list[Image]:
        try:
            with path.open("rb") as file, av.open(file, "r", "mp4") as video:
                return [frame.to_ndarray(format="rgb24") for frame in _some(list(video.decode(video=0)))]
        except (OSError, av.FFmpegError, IndexError) as error:
            raise UserError(f"The video {path} cannot be read ({error}). Download it again.") from error

    for name in sorted(name for name in list_folder(folder / "json" / split)[0] if name.endswith(".json")):
        for clip in _records(folder / "json" / split / name, _Clip):
            yield clip.uid, clip.text, functools.partial(frames, _within(folder / "videos", clip.video))


def _recorded(folder: Path, split: str) -> Iterator[tuple[str, str, Callable[[], list[Image]]]]:
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    from visuomotor.data.formats import tfrecord

    def frames(name: str, encoded: list[bytes]) -> list[Image]:
        try:
            return list(map(images.decode, encoded))
        except ValueError as error:
            raise UserError(f"A frame of {name} in {folder} does not decode ({error}). Download it again.") from error

    for file in (folder / "tfrecord" / split / name for name in sorted(list_folder(folder / "tfrecord" / split)[0])):
        for number, record in enumerate(tfrecord.read_records(file)):
            if isinstance(record, Damaged):
                raise record
            try:
                lists = tf_example_pb2.SequenceExample.FromString(record[1]).feature_lists.feature_list
                text = lists["texts"].feature[0].bytes_list.value[0].decode()
                encoded = [step.bytes_list.value[0] for step in _some(lists["images"].feature)]
            except (DecodeError, IndexError, ValueError) as error:
                raise tfrecord.damaged(file, number, "not RoboVQA's: it lacks `texts` or `images`") from error
            yield (name := f"{file.name}/{number}"), text, functools.partial(frames, name, encoded)
