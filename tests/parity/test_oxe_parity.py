"""Every published schema, as shards that TFDS writes for it, and each built-in record on its own schema."""

import numpy as np
import pytest
import tensorflow_datasets as tfds

from tests.helpers import SHARED, needs_shared
from visuomotor import open_dataset
from visuomotor.data import catalog
from visuomotor.data.clips import ClipSource

tfds.core.utils.gcs_utils._is_gcs_disabled = True
pytestmark = needs_shared

SCHEMAS = SHARED / "oxe_schemas"
FOLDERS = [file.parent for file in sorted(SCHEMAS.rglob("features.json")) if file.parts[-3] != "sd"]  # Not RLDS.
STEPS, COLOUR = 3, (200, 90, 30)
# Berkeley's Bridge is checked on real shards. The rest are not among the schemas.
WITHOUT_SCHEMA = {"bridge_orig", "toto", "furniture_bench_dataset", "droid"} | {
    n for n in catalog.RECORDS if "libero" in n
}


def made_up(feature, rng, name=""):
    if isinstance(feature, tfds.features.FeaturesDict):
        return {key: made_up(child, rng, key) for key, child in feature.items()}
    if isinstance(feature, tfds.features.Sequence):
        return [made_up(feature.feature, rng) for _ in range(feature._length or STEPS)]
    shape, dtype = [2 if size is None else size for size in feature.shape], feature.np_dtype
    if dtype in (np.str_, np.object_):
        return np.full(shape, "pick up the cup", object) if shape else "pick up the cup"
    if isinstance(feature, tfds.features.Image):
        return np.broadcast_to(COLOUR[: shape[-1]], shape).astype(dtype)
    if name == "instruction":
        return np.frombuffer(b"pick up the cup".ljust(shape[0], b"\0"), np.uint8).astype(dtype)
    return (rng.uniform(-1, 1, shape) if np.dtype(dtype).kind == "f" else rng.integers(0, 2, shape)).astype(dtype)


def write_with_tfds(schema, folder, file_format="tfrecord"):
    """Two episodes, of which only the second is a `success`."""
    features, rng = tfds.features.FeatureConnector.from_config(str(schema)), np.random.default_rng(0)
    episodes = [made_up(features, rng) | ({"success": bool(n)} if "success" in features else {}) for n in range(2)]
    (folder := folder / schema.parent.name / schema.name).mkdir(parents=True)
    identity = tfds.core.DatasetIdentity("made_up", tfds.core.Version("1.0.0"), str(folder), "made_up")
    writer = tfds.core.SequentialWriter(
        tfds.core.DatasetInfo(builder=identity, features=features), 1, file_format=file_format
    )
    writer.initialize_splits(["train"])
    writer.add_examples({"train": episodes})
    writer.close_all()
    return folder, episodes


def record_of(schema):
    name = schema.parent.name.removesuffix("_converted_externally_to_rlds")
    return {"bridge": "bridge_oxe"}.get(name, name if name in catalog.RECORDS else None)


@pytest.mark.parametrize("schema", FOLDERS, ids=lambda folder: str(folder.relative_to(SCHEMAS)))
def test_a_schema_opens_and_its_record_fits(schema, tmp_path):
    folder, episodes = write_with_tfds(schema, tmp_path)
    name = record_of(schema)
    dataset = open_dataset(folder, **{"pixels": "raw"} if name == "fmb" else {})  # The one that was released as JPEG.
    assert (dataset.lengths.tolist(), dataset.record.like, dataset.notes) == ([STEPS] * 2, name, [])
    steps = list(map(tfds.core.utils.flatten_nest_dict, episodes[1]["steps"]))
    for field in dataset.fields:
        np.testing.assert_allclose(dataset[1].field(field), [step[field] for step in steps], rtol=1e-7)
    record = catalog.RECORDS.get(name)
    for camera in dataset.cameras:
        is_bgr = record and camera in (record.bgr_cameras or "").split(",")
        np.testing.assert_allclose(
            dataset[1].frames(camera, [2]).mean((0, 1, 2)), COLOUR[:: -1 if is_bgr else 1], atol=3
        )
    if record:
        assert (dataset.record.wrist_camera, dataset.record.bgr_cameras) == (record.wrist_camera, record.bgr_cameras)
        assert (dataset.camera, dataset[1].instruction) == (record.camera, "pick up the cup")
        assert dataset[1].standard_actions.shape == (STEPS, 7)
        assert ClipSource(dataset, 1, 2).clip_counts.tolist() == {"kuka": [0, 2], "bridge_oxe": [1, 1]}.get(
            name, [2, 2]
        )


def test_every_record_with_a_published_schema_is_covered():
    assert set(catalog.RECORDS) - set(map(record_of, FOLDERS)) == WITHOUT_SCHEMA


@pytest.mark.parametrize(
    ("source", "motion", "opening"),
    [
        ("taco_play", lambda a: a["rel_actions_world"][:6], lambda s: max(s["action"]["rel_actions_world"][-1], 0)),
        ("jaco_play", lambda a: np.r_[a["world_vector"], 0, 0, 0], None),
        ("nyu_franka_play*", lambda a: a[-8:-2], lambda s: max(s["action"][-2], 0)),
        ("berkeley_fanuc*", lambda a: a, lambda s: 1 - s["observation"]["state"][6]),
        ("austin_buds*", lambda a: a[:6], lambda s: 1 - max(s["action"][-1], 0)),
        (
            "bc_z",
            lambda a: np.r_[a["future/xyz_residual"][:3], a["future/axis_angle_residual"][:3]],
            lambda s: 1 - s["action"]["future/target_close"][0],
        ),
    ],
)
def test_the_irregular_layouts(tmp_path, source, motion, opening):
    folder, episodes = write_with_tfds(next(SCHEMAS.glob(f"{source}/0.1.0")), tmp_path, "array_record")
    standard, steps = open_dataset(folder)[0].standard_actions, episodes[0]["steps"]
    np.testing.assert_allclose(standard[:, :6], [motion(step["action"]) for step in steps], rtol=1e-6)
    if opening:
        np.testing.assert_allclose(standard[:, 6], list(map(opening, steps)), atol=1e-6)
