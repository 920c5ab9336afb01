"""Small random Prismatic and pi0.5 checkpoints, written and run by timm 0.9.10, transformers and lerobot."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from benchmarks.lerobot import with_lerobot
from tests.helpers import relative_error
from visuomotor.backbones import pi05, prismatic
from visuomotor.backbones.pretrained import find_vlm
from visuomotor.backbones.vlm import PADDING, UNNAMED_IMAGE, Prompt, Vlm
from visuomotor.backbones.vocabulary import write_byte_vocabulary
from visuomotor.data import distractor
from visuomotor.nn import flow
from visuomotor.nn.trees import joined, replaced
from visuomotor.policy import weights
from visuomotor.policy.config import BackboneConfig, HeadConfig, PolicyConfig, Sizes
from visuomotor.policy.model import build_model
from visuomotor.policy.targets import Actions

KEY, HORIZON = jax.random.key(0), 5
FRAMES = np.stack([pi05.letterboxed(frame, (224, 224)) for frame in distractor.load_film()[:160:40]]).reshape(
    2, 2, 224, 224, 3
)
PI05 = pi05.RANDOM["pi05"] | {"text_config": pi05.RANDOM["pi05"]["text_config"] | {"vocab_size": 257_152}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("bases"), np.random.default_rng(0)
    noise_key, time_key = jax.random.split(KEY)  # As the loss draws them.
    acting = {
        "frames": FRAMES,
        "filmed": [[True, True], [True, False]],
        "ids": np.where(np.arange(9) < np.c_[[9, 6]], rng.integers(0, 257_152, (2, 9)), PADDING),
        "noise": jax.random.normal(jax.random.split(noise_key, 1)[0], (2, HORIZON, 32)),
        "times": flow.draw_times(time_key, 2),
        "actions": np.pad(rng.uniform(-1, 1, (2, HORIZON, 7)), [(0, 0), (0, 0), (0, 25)]).astype(np.float32),
    }
    for name, config in (prismatic.RANDOM | {"pi05": PI05}).items():
        write_byte_vocabulary(own := folder / name)
        (own / "config.json").write_text(json.dumps(config))
        np.savez(own / "given", **acting if name == "pi05" else {"frames": FRAMES, "ids": rng.integers(0, 256, (1, 9))})
    with_lerobot("tests.parity.bases_peer", *folder.iterdir(), packages="models")
    return folder


def read(vlm):
    return jax.tree.map(lambda leaf: leaf[()], vlm.weights())


@pytest.mark.parametrize("name", prismatic.RANDOM)
def test_both_towers_and_every_layer_of_the_decoder(folder, name):
    vlm, given, theirs = (
        find_vlm(str(folder / name)),
        *(np.load(folder / name / f"{x}.npz") for x in ("given", "found")),
    )
    ids = np.insert(given["ids"], [1] * 512, UNNAMED_IMAGE, axis=1)
    prompt, model = Prompt.in_order(ids, FRAMES[:1], vlm.shape), Vlm(vlm.shape).bind({"params": read(vlm)})
    patches = model.see(prompt.tiles, prompt.extents).reshape(theirs["patches"].shape)
    for tower in (slice(16), slice(16, None)):
        assert relative_error(patches[..., tower], theirs["patches"][..., tower]) < 1e-5
    trace = model.trace(prompt)
    assert relative_error(np.vstack([*trace.states[:-1], trace.final]), theirs["states"][1:]) < 1e-5


def test_a_run_of_prismatics_own_code_with_timms_towers_gives_the_same_weights(folder):
    run = folder / "adapter" / "run"
    write_byte_vocabulary(run / "Qwen2.5-0.5B")
    (run / "config.json").write_text(json.dumps({"model": prismatic.RANDOM["adapter"]}))
    ours, theirs = (flatten_dict(read(find_vlm(str(path)))) for path in (run, run.parent))
    assert ours.keys() == theirs.keys()
    for path in ours:  # timm has resampled DINOv2's positions from 37 x 37.
        np.testing.assert_allclose(ours[path], theirs[path], atol=1e-6 * (path[-1] == "positions"), rtol=0)


def loaded(folder, action):
    vlm, given = find_vlm(str(folder / "pi05")), np.load(folder / "pi05" / "given.npz")
    backbone = BackboneConfig(queries=0, tuning="full", image_size=224, text_tokens=9)
    config = PolicyConfig(dtype="float32", backbone=backbone, head=HeadConfig("flow", 16, 2))
    model = build_model(config, Sizes(HORIZON, action, 0, 2, (224, 224, 3), 521), Actions, vlm.shape)
    shapes = joined(*jax.eval_shape(model.init, KEY))
    variables = replaced(shapes, weights.pretrained(read(vlm), model))
    text = np.hstack([np.where(given["filmed"].repeat(256, 1), UNNAMED_IMAGE, PADDING), given["ids"]])
    batch = {"cameras": FRAMES, "filmed": given["filmed"], "text": text, "state": np.zeros((2, 0), np.float32)}
    batch |= {"dimensions": np.ones((2, action), bool), "actions": given["actions"][..., :action]}
    return model, variables, model.weighed(batch | {"action_mask": np.ones((2, HORIZON, action), bool)}), given["noise"]


def test_pi05_samples_lerobots_actions_from_the_same_noise(folder):
    model, variables, batch, noise = loaded(folder, 32)
    ours = jax.jit(model.denoised)(variables, batch, {"actions": noise})["actions"]
    theirs = np.load(folder / "pi05" / "found.npz")["actions"]
    assert relative_error(ours, theirs) < 1e-4 < 0.1 < relative_error(noise, theirs)


def test_pi05s_loss_on_a_narrower_robot_is_lerobots_on_its_dimensions(folder):
    model, variables, batch, _ = loaded(folder, 7)
    theirs = np.load(folder / "pi05" / "found.npz")["errors"][..., :7].mean()
    assert jax.jit(model.loss)(variables, {}, batch, KEY)[0] == pytest.approx(theirs, 1e-4)
