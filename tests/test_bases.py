"""OpenVLA, VLA-Adapter and pi0.5 as starting points: their sizes, prompts and refusals. Parity checks their outputs."""

import hashlib
import json
import math
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

from tests.helpers import refusal, train_arguments
from visuomotor import UserError, load_config
from visuomotor.backbones import pi05, prismatic, stored
from visuomotor.backbones.pretrained import find_vlm, known_vlm
from visuomotor.backbones.vlm import PADDING, UNNAMED_IMAGE
from visuomotor.backbones.vocabulary import read_vocabulary
from visuomotor.nn.placement import targeting
from visuomotor.policy import weights
from visuomotor.policy.senses import framed, open_senses
from visuomotor.policy.training import outlines, settings_of

PRESETS = {"openvla": "terra/libero", "adapter": "uvt/libero_adapter", "pi05": "uvt/libero_pi05"}
PI05 = {"preset": "uvt/libero_pi05", "backbone__model": "random-pi05", "backbone__image_size": 28, "mesh__fsdp": 1}
PI05 |= {"head__width": 16, "head__layers": 2, "target__kind": "actions", "batch_size": 4, "dtype": "float32"}


def inventory(name):
    family, shape = known_vlm(name)
    return stored.tensor_shapes(family.layout(shape))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [(prismatic.OPENVLA, 7_541_237_184), (prismatic.ADAPTER, 1_252_496_448), (pi05.BASE, 3_616_757_520)],
)
def test_the_layouts_have_the_published_counts(name, parameters):
    assert sum(map(math.prod, inventory(name).values())) == parameters


def test_openvlas_layout_has_the_released_names_and_shapes():
    """The digest is that of the headers of openvla/openvla-7b's three files, at revision 47a0ec7."""
    lines = "\n".join(f"{name} {list(shape)}" for name, shape in sorted(inventory(prismatic.OPENVLA).items()))
    assert hashlib.sha256(lines.encode()).hexdigest().startswith("99212ba7b2a20bff01a94924f7787248")


def settings(name, **changes):
    small = {"backbone.model": f"random-{name}", "backbone.image_size": 28, "backbone.text_tokens": 200}
    return settings_of(load_config(PRESETS[name], small | {"head.width": 16, "head.layers": 2} | changes))


@pytest.mark.parametrize("name", PRESETS)
def test_every_weight_of_the_base_is_loaded_and_none_stays_blank(name):
    model = outlines(settings(name, **{"backbone.tuning": "full", "backbone.image_size": 224}))[0].task
    variables = flatten_dict(weights.in_use(*jax.eval_shape(model.init, jax.random.key(0))))
    published = flatten_dict(weights.pretrained(find_vlm(f"random-{name}").weights(), model))
    wanted = [path for path in variables if path[1] == "vlm" or (name == "pi05" and path[0] == "head")]
    assert {path: variables[path].shape for path in wanted} == {path: published[path].shape for path in wanted}


QWEN = "<|im_start|>####system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n"
QWEN += "<|im_start|>user\nWhat action should the robot take to open the_box?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "state", "prompt"),
    [
        ("openvla", [0.5], "<s>####In: What action should the robot take to open the_box?\nOut: "),
        ("adapter", [0.5], QWEN),
        ("pi05", [], "####<bos>Open the box.\n"),
        (
            "pi05",
            [-1.2, -1, -0.001, 0, 0.5, 1, 3],
            "####<bos>Task: Open the box., State: -1 0 127 128 192 255 255;\nAction: ",
        ),
    ],
)
def test_each_gets_the_prompt_that_it_was_trained_with(name, state, prompt):
    senses = open_senses(settings(name))
    [ids] = senses.text([" Open the_box. "], np.array([[True, False]]), [np.array(state)])
    vocabulary = read_vocabulary(senses.folder)
    ids = np.where(ids == UNNAMED_IMAGE, vocabulary.token_to_id("#"), ids)[ids != PADDING]
    assert vocabulary.decode(ids.tolist(), skip_special_tokens=False) == prompt


def test_padding_and_truncation_that_were_saved_with_a_tokenizer_change_nothing(tmp_path):
    used = read_vocabulary(folder := copied("pi05", tmp_path / "base", dict))
    used.enable_padding(length=20)
    used.enable_truncation(3)
    used.save(str(folder / "tokenizer.json"))
    both = (open_senses(settings("pi05", **own)) for own in ({}, {"backbone.model": str(folder)}))
    assert np.array_equal(*(senses.text(["open the box"], np.ones((1, 2), bool), [np.zeros(2)]) for senses in both))


def test_an_accelerator_gets_only_the_vlms_kernels_in_bfloat16():
    layer = {"kernel": np.ones((2, 2), np.float32), "bias": np.ones(2, np.float32)}
    with targeting("cuda"):
        placed, _ = weights.on_devices({"backbone": {"vlm": layer, "state": layer}, "head": layer}, "bfloat16")
    assert [path for path, x in flatten_dict(placed).items() if x.dtype != "float32"] == [("backbone", "vlm", "kernel")]


def test_a_prismatic_sees_the_middle_that_its_random_crops_surround():
    frame = np.full((224, 224, 3), 200, np.uint8)
    frame[5:-5, 5:-5] = 50  # A little over 90% of the area.
    assert np.unique(framed(open_senses(settings("adapter", **{"backbone.image_size": 224})), frame)).tolist() == [50]


def copied(name, folder, change):
    shutil.copytree(find_vlm(f"random-{name}").folder, folder)
    tensors = safetensors.numpy.load_file(file := folder / "model.safetensors")
    safetensors.numpy.save_file(change(tensors), file)
    return folder


@pytest.mark.parametrize("name", PRESETS)
def test_missing_extra_and_misshapen_tensors_are_named(name, tmp_path):
    lost, *_, bent = sorted(inventory(f"random-{name}"))
    faults = {bent: np.zeros(3, np.float32), "stray.weight": np.zeros(1, np.float32)}
    folder = copied(name, tmp_path / "base", lambda all: {key: x for key, x in all.items() if key != lost} | faults)
    with pytest.raises(UserError) as error:
        find_vlm(str(folder)).weights()
    wanted = f"{lost} is missing", f"{bent} has the shape (3,)", "stray.weight is unexpected"
    assert all(fault in str(error.value) for fault in wanted)


def test_pi05_as_lerobot_saves_a_fine_tuned_one(tmp_path):
    def saved(tensors):
        return {f"model.{key.replace('model.language_model.embed_tokens', 'lm_head')}": x for key, x in tensors.items()}

    folder = copied("pi05", tmp_path / "base", saved)
    safetensors.numpy.save_file(
        {"action.q01": np.zeros(7)}, folder / "policy_preprocessor_step_2_normalizer.safetensors"
    )
    assert np.array_equal(*(find_vlm(name).weights()["words"][()] for name in (str(folder), "random-pi05")))


def test_wrong_settings_are_refused_before_any_work(squares, annotated, tmp_path, capsys):
    def refused(data=squares, **changes):
        return refusal(capsys, train_arguments(data, tmp_path / "run", **changes))

    assert "--config.head.width=16 --config.head.layers=2" in refused(**PI05 | {"head__width": 32})
    assert "text_tokens" in refused(**PI05 | {"observation__state": True, "backbone__text_tokens": 44})
    assert "is a policy's backbone" in refused(annotated, preset="robointer/planner_small", vlm__model="random-pi05")
    bent = copied("pi05", tmp_path / "bent", lambda tensors: tensors | {"stray": np.zeros(1, np.float32)})
    assert "stray is unexpected" in refused(**PI05 | {"backbone__model": bent})
    folder = copied("openvla", tmp_path / "base", dict)
    (folder / "config.json").write_text(
        json.dumps(prismatic.RANDOM["openvla"] | {"image_resize_strategy": "letterbox"})
    )
    assert "image_resize_strategy must be resize-naive" in refused(**PI05 | {"backbone__model": folder})
    assert not (tmp_path / "run" / "run.json").exists()


def test_a_prismatic_config_must_state_how_it_resizes(tmp_path):
    folder, config = copied("openvla", tmp_path / "base", dict), dict(prismatic.RANDOM["openvla"])
    del config["image_resize_strategy"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="image_resize_strategy must be resize-naive"):
        find_vlm(str(folder))
