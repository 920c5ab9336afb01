"""The world model's parts, against formulas."""

import cv2
import jax
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from robointer_jax.control import Controls
from robointer_jax.world import imagining, scores, steering, windows
from robointer_jax.world.conditions import Given
from robointer_jax.world.config import ControlConfig, DenoiserConfig, DropoutConfig, SamplingConfig, WorldConfig
from robointer_jax.world.model import WorldModel
from tests.helpers import moving_square, relative_error
from tests.properties import quick
from visuomotor.backbones.codec import require_multiple
from visuomotor.backbones.vae import VaeShape
from visuomotor.errors import UserError
from visuomotor.nn import convolution, flow

VAE = VaeShape((4, 4), 1, (0.0,) * 2, (1.0,) * 2, halves_time=(True,))


def model_of(kind=WorldModel, change=0.0, **settings):
    denoiser = DenoiserConfig("", 12, 1, 2, 8, 4, 0, change)
    settings = {"conditions": "text,actions", "image_size": 8, "history": 2, "future": 3, "dtype": "float32"} | settings
    return kind(WorldConfig(model=denoiser, **settings), VAE, 4, 2)


def batch_of(model, rows):
    rng = np.random.default_rng(0)
    batch = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), model.batch_shapes(rows))
    return batch | {"seed": np.c_[np.arange(rows), np.zeros(rows)].astype(np.uint32)}


class Knowing(WorldModel):
    """Its future is the present, plus 1 if it is given actions."""

    def embedded(self, params, batch):
        return batch["history"][:, -1:].astype(np.float32) + batch["given"].actions[:, None, None, None, None]

    def velocity(self, params, embedded, noisy, times):
        return (noisy - embedded) / times[:, None, None, None, None]


def test_winograds_convolution_is_scipys():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(1, 6, 9, 96)).astype(np.float32), rng.normal(size=(96, 96, 3, 3)).astype(np.float32)
    padded = np.pad(x[0].astype(float), [(1, 1), (1, 1), (0, 0)])
    expected = np.dstack([scipy.signal.correlate(padded, kernel.transpose(1, 2, 0), "valid") for kernel in weight])
    fast = convolution.from_torch(weight, fast=True)
    assert len(fast) == 6
    for kernel in (fast, convolution.from_torch(weight)):
        assert relative_error(convolution.convolved(x, kernel)[0], expected) < 1e-5


def test_the_loss_is_zero_for_the_true_velocity_and_counts_each_dropped_condition():
    for chance, together in ((0.0, 0.0), (0.3, 0.0), (0.3, 0.5)):
        model = model_of(Knowing, dropout=DropoutConfig(actions=chance, together=together), shift=100)
        batch = batch_of(model, 4000)
        batch["future"] = (batch["history"][:, -1:].astype(np.float32) + 1).repeat(3, 1)
        loss = jax.jit(model.loss)({}, {}, batch, jax.random.key(0))[0]  # A row without actions is off by 1 / t.
        assert loss == pytest.approx(1 - (1 - chance) * (1 - together), rel=0.1, abs=1e-6)


@pytest.mark.parametrize(("guidance", "added"), [(1, 1), (3, 3), (0, 0)])
def test_the_sampler_reaches_the_future_and_guidance_goes_beyond(guidance, added):
    batch = batch_of(model := model_of(Knowing, sampling=SamplingConfig(3, guidance)), 2)
    expected = (batch["history"][:, -1:].astype(float) + added).repeat(3, 1)
    np.testing.assert_allclose(model.sample({}, batch), expected, atol=1e-4)


def test_a_shift_multiplies_the_ratio_of_noise_to_data():
    times = flow.shifted(np.array([0.2, 0.5]), 3)
    np.testing.assert_allclose(times / (1 - times), [0.75, 3])


def test_a_new_model_of_changes_is_the_best_for_gaussian_ones():
    model, rng, t = model_of(change=0.3), np.random.default_rng(0), 0.4
    batch, params = batch_of(model, 400), jax.jit(model.init)(jax.random.key(0))[0]
    present = batch["history"][:, -1:].astype(float)
    clean, noise = present + rng.normal(0, 0.3, batch["future"].shape), rng.normal(size=batch["future"].shape)
    noisy = (1 - t) * clean + t * noise
    velocity = jax.jit(lambda x: model.velocity(params, model.embedded(params, batch), x, np.full(400, t)))(noisy)
    inputs = np.c_[noisy.ravel(), np.broadcast_to(present, noisy.shape).ravel()]
    assert relative_error(np.ravel(velocity), inputs @ np.linalg.lstsq(inputs, (noise - clean).ravel())[0]) < 0.01


def test_each_condition_counts_when_it_is_given_and_only_then():
    model, rng = model_of(conditions="text,actions,trace", control=ControlConfig("vae")), np.random.default_rng(1)
    shapes, batch = jax.eval_shape(model.init, jax.random.key(0))[0], batch_of(model, 1)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    batch["control"], times = rng.normal(size=(1, 5, 4, 4, 2)), np.array([0.5])
    velocity = jax.jit(lambda batch: model.velocity(params, model.embedded(params, batch), batch["future"], times))
    for name in Given._fields:
        for is_given in (True, False):
            own = batch | {"given": batch["given"]._replace(**{name: np.array([is_given])})}
            assert (np.abs(velocity(own) - velocity(own | {name: -own[name]})).max() > 1e-4) == is_given, name


def test_the_average_follows_the_weights():
    model, state, expected = model_of(average=0.5), {"average": np.float32(9)}, 9
    for step in range(14):
        state = model.averaged(state, np.float32(step**2), step)
        expected += (1 - min(0.5, step / (10 + step))) * (step**2 - expected)
    assert state["average"] == pytest.approx(expected)


def test_a_window_has_its_own_steps_and_nothing_before_the_present():
    model = model_of(conditions="actions,trace", image_size=64, future=2)
    path, actions = np.c_[np.arange(17) / 16 * 0.8 + 0.1, np.full(17, 0.5)], np.c_[np.arange(16.0)]
    moves = windows.Steering(2, actions, Controls(np.full((17, 1, 2), 0.2), path))
    steerings = moves.after(4), windows.Steering(2), moves.after(8)
    batch = windows.conditions(model, np.zeros((3, 2, 4, 4, 2)), np.ones((3, 1, 4)), steerings)
    assert batch["actions"][0].tolist() == [[8.5, 0, 10.5, 0], [12.5, 0, 14.5, 0]]
    assert np.array(batch["given"]).tolist() == [[True] * 3, [False] * 3, *[[True, False, False]] * 2]
    video = batch["control"][0]
    assert not video[:2].any() and not video[..., 2].any()
    assert [np.nonzero(frame)[1].mean() for frame in video[2:, ..., 0]] == (path[8::2, 0] * 64).astype(int).tolist()


def test_a_still_background_does_not_flatter_the_moving_region():
    present = np.full((96, 96, 3), 100, np.uint8)
    truth = present[None].copy()
    truth[0, 40:50, 40:50] = 151
    moving = scores.moving_region(present, truth)
    assert moving.sum() == 14**2 and moving[0, 38:52, 38:52].all()
    found = scores.clip_scores(present[None], truth, moving, None)
    assert found["psnr"] == pytest.approx(-10 * np.log10(0.04 * 100 / 96**2))
    assert found["moving_psnr"] == pytest.approx(-10 * np.log10(0.04 * 100 / 14**2))
    assert found["moving_ssim"] < 0.5 < 0.95 < found["ssim"]
    assert set(scores.clip_scores(truth, truth, moving & False, None)) == {"psnr", "ssim"}


def test_a_blurred_square_is_found_where_it_is():
    *known, new = (moving_square(seed, 60) for seed in range(30))
    frames, points = (np.concatenate([one["observation"][key] for one in known]) for key in ("image", "state"))
    found = steering.locator(frames, points)([cv2.blur(frame, (5, 5)) for frame in new["observation"]["image"]])
    assert np.median(np.linalg.norm(found - new["observation"]["state"], axis=1)) < 2


@quick
@given(
    st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=2, max_size=6),
    st.sampled_from([("{},{}", " "), ("({}, {})", ", "), ("[{}, {}]", ","), ("{} {}", ";\n")]),
    st.sampled_from(["{}", " [{}] "]),
)
def test_a_trace_is_read_however_it_is_typed(points, forms, outer):
    parsed = imagining.parse_trace(outer.format(forms[1].join(forms[0].format(*point) for point in points)))
    assert parsed.tolist() == list(map(list, points))
    np.testing.assert_allclose(imagining.along(parsed, 3 * len(points) - 2)[::3], points, atol=1e-12)


@quick
@given(st.text("0123456789.,; ()[]-+enaif", max_size=24))
def test_any_other_text_is_a_trace_in_the_image_or_is_refused(text):
    try:
        points = imagining.parse_trace(text)
    except UserError as error:
        assert "trace" in str(error)
    else:
        assert len(points) > 1 and 0 <= points.min() <= points.max() <= 1


@quick
@given(st.integers(-5, 99), st.integers(1, 9), st.integers(1, 9))
def test_a_refusal_names_the_nearest_valid_values(value, unit, first):
    valid = range(first, 200, unit)
    if value in valid:
        require_multiple("x", value, unit, first, "y")
        return
    with pytest.raises(UserError) as refused:
        require_multiple("x", value, unit, first, "y")
    nearest = [x for x in valid if x < value][-1:] + [x for x in valid if x > value][:1]
    assert str(refused.value).endswith(f" {' and '.join(map(str, nearest))}.")
