"""Each reader on its files as people save them, and as they damage them."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robointer_jax
import terra_jax
from tests.helpers import snapshot, write_lerobot
from tests.properties import quick
from visuomotor import UserError, open_dataset
from visuomotor.backbones.chat import Chat
from visuomotor.backbones.pretrained import find_vlm
from visuomotor.train.metrics import read_metrics


def resaved(folder, parent):
    """As Windows saves text, in a folder with spaces and accents, read-only, behind a link."""
    copy = shutil.copytree(folder, parent / "mes données (2)" / folder.name)
    for file in [*copy.rglob("*.json"), *copy.rglob("*.jsonl")]:
        if "checkpoints" not in file.parts:  # Those are Orbax's.
            file.write_text(file.read_text(encoding="utf-8") + "\n\n", encoding="utf-8-sig", newline="\r\n")
    for path in [*copy.rglob("*"), copy]:
        path.chmod(0o555)
    (link := parent / "raccourci é").symlink_to(copy.parent)
    return link / folder.name


def episodes(path):
    dataset = open_dataset(path)
    return [(one.instruction, one.actions, one.frames(dataset.camera, [3])) for one in dataset]


def annotations(path):
    return [(one.path, one.at(2).subtask) for one in robointer_jax.open_annotations(path)]


def questions(path):
    return [(item.id, item.prompt) for item in robointer_jax.read_vqa(path, split="train", form="llava")]


def run(path):
    return read_metrics(path), terra_jax.load(path).encode(np.zeros((1, 5, 8, 8, 3), np.uint8))


def weights(path):
    return terra_jax.load(path).strides


def vlm(path):
    return Chat(find_vlm(str(path)), 64).encode([(8, 8), "what is this?"]).ids


def stored(name):
    def unpacked(request, folder):
        shutil.unpack_archive(Path(__file__).parent / "stored" / "annotations_v1.zip", folder)
        return folder / name

    return unpacked


READERS = {
    "rlds": (lambda request, _: request.getfixturevalue("squares"), episodes),
    "lerobot_v2": (lambda _, folder: write_lerobot(folder, "v2.1", range(2)), episodes),
    "lerobot_v3": (lambda _, folder: write_lerobot(folder, "v3.0", range(2)), episodes),
    "released_annotations": (lambda request, _: request.getfixturevalue("annotated"), annotations),
    "own_annotations": (stored("notes"), annotations),
    "questions": (stored("questions"), questions),
    "run": (lambda request, _: request.getfixturevalue("finished"), run),
    "vlm": (lambda *_: find_vlm("random").folder, vlm),
}


@pytest.mark.parametrize("kind", READERS)
def test_the_result_is_the_clean_ones_and_nothing_is_written(kind, request, tmp_path):
    make, read = READERS[kind]
    clean = make(request, tmp_path / "clean")
    before = snapshot(saved := resaved(clean, tmp_path))
    expected = read(clean)
    assert len(expected)
    np.testing.assert_equal(read(saved), expected)
    assert snapshot(saved) == before


ABSENT = object()
WRONG = (ABSENT, None, "x", -1, 0, 10**9, 1.5, [], {}, [1], {"a": 1})


def places(value, place=()):
    """Of every key, and of each list's first item."""
    for key in value if isinstance(value, dict) else range(isinstance(value, list) and min(len(value), 1)):
        yield (*place, key)
        yield from places(value[key], (*place, key))


def changed(value, place, new):
    value, (key, *rest) = value.copy(), place
    value[key] = changed(value[key], rest, new) if rest else new
    if value[key] is ABSENT:
        del value[key]
    return value


def read_changed(read, clean, file, place, new):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(
            clean,
            Path(scratch, clean.name),
        )
        (copy / file).write_text(json.dumps(changed(json.loads((clean / file).read_text()), place, new)))
        return read(copy)


DESCRIPTIONS = {
    "rlds": ["features.json", "dataset_info.json"],
    "lerobot_v3": ["meta/info.json"],
    "own_annotations": ["annotations.json"],
    "questions": ["vqa.json"],
    "run": ["run.json", "backbone/config.json"],
    "vlm": ["config.json"],
}


@pytest.fixture
def clean(kind, request, tmp_path):
    return READERS[kind][0](request, tmp_path / "clean")


@pytest.mark.parametrize("kind", DESCRIPTIONS)
@quick
@given(data=st.data())
def test_any_wrong_value_in_a_description_is_harmless_or_named(kind, clean, data):
    read = weights if kind == "run" else READERS[kind][1]
    file = data.draw(st.sampled_from(DESCRIPTIONS[kind]))
    place = data.draw(st.sampled_from(list(places(json.loads((clean / file).read_text())))))
    with contextlib.suppress(UserError):
        assert len(read_changed(read, clean, file, place, data.draw(st.sampled_from(WRONG))))


@pytest.mark.parametrize(
    ("kind", "file", "place", "new", "cause"),
    [
        ("run", "run.json", ("stages", 0, "steps"), [], "at stages.0.steps, input should be a valid integer"),
        ("run", "run.json", ("action_ranges", 0), "x", "at action_ranges.0, input should be an object"),
        ("run", "run.json", ("block",), "x", "at block, input should be a valid array"),
        ("run", "run.json", ("data",), [], "list different sources"),
        ("run", "run.json", ("config", "model", "width"), 64, "does not match its run.json"),
        ("run", "backbone/config.json", ("num_attention_heads",), 5, "5 heads do not divide its width, 32"),
        ("own_annotations", "annotations.json", ("data",), 1.5, "at data, input should be a valid string"),
        ("vlm", "config.json", ("scale_factor",), 0, "its merge would be 0"),
        ("vlm", "config.json", ("text_config", "num_hidden_layers"), 10**9, "from 1 to 1,024"),
    ],
)
def test_the_message_names_the_value(kind, file, place, new, cause, clean):
    with pytest.raises(UserError, match=cause):
        read_changed(READERS[kind][1], clean, file, place, new)
