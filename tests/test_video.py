"""Video read by its packets, against FFmpeg playing the whole file."""

import os
import shutil
import struct

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import SHARED, decoded, moving_square, needs_shared, write_video, write_videos
from tests.properties import quick
from visuomotor import UserError, clip_batches, open_dataset
from visuomotor.data import frames, images, video

NOISE = np.random.default_rng(0).integers(0, 6, (60, 64, 96, 3), np.uint8)
SCENE = moving_square(1, steps=60, size=96)["observation"]["image"][:, :64] + NOISE
KINDS = {
    "b-frames.mp4": ("libx264", {"g": "25", "bf": "3", "sc_threshold": "0"}),
    "open-gop.mp4": ("libx264", {"x264-params": "open-gop=1:keyint=12:scenecut=0:b-adapt=0"}),
    "hevc.mov": ("libx265", {"x265-params": "keyint=12:min-keyint=12:b-adapt=0:log-level=none"}),
    "av1.mp4": ("libsvtav1", {"g": "2", "preset": "12"}),
    "av1-long.mkv": ("libsvtav1", {"g": "20", "preset": "12"}),
    "vp9.webm": ("libvpx-vp9", {"g": "16", "deadline": "realtime"}),
    "vp8.webm": ("libvpx", {"g": "16"}),
    "h264.mkv": ("libx264", {"g": "25"}),
    "h264.avi": ("libx264", {"g": "25", "bf": "3"}),
    "mpeg4.avi": ("mpeg4", {"g": "12"}),
    "opencv.mp4": ("mpeg4", {"g": "12", "bf": "2"}),
    "png.mov": ("png", {}),
    "raw.avi": ("rawvideo", {}),
    "intra-refresh.mp4": ("libx264", {"x264-params": "intra-refresh=1:keyint=12"}),
    "mjpeg.avi": ("mjpeg", {}),
    "full-range-709.mp4": ("libx264", {"colorspace": "bt709", "color_range": "pc"}),
}


@pytest.fixture(scope="module", params=KINDS)
def clip(request, tmp_path_factory):
    codec, options = KINDS[request.param]
    path = write_video(tmp_path_factory.mktemp("video") / request.param, SCENE, codec, **options)
    return open_dataset(path, skip_damaged=True)[0], decoded(path)


@quick
@given(st.lists(st.integers(0, 59), min_size=1, max_size=6))
def test_any_frames_in_any_order_equal_ffmpegs(clip, steps):
    episode, expected = clip
    assert len(episode) == 60
    np.testing.assert_array_equal(list(frames.read_rgb(episode, "video", steps)), expected[steps])


def test_a_folder_of_videos_as_people_keep_it(tmp_path, caplog):
    folder = write_videos(tmp_path / "mes vidéos" / "Train", range(3)).parent
    write_videos(folder / "Val Set" / "day 2", [3])
    write_videos(folder / "test_tubes", [4])
    (folder / "Train" / "take 0.mp4").rename(folder / "Train" / "take: 0.MP4")
    for litter in ("._take 1.mp4", "notes.txt", ".cache/part.mp4"):
        (folder / litter).parent.mkdir(exist_ok=True)
        (folder / litter).write_text("not a video")
    (folder / "absent.mp4").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    (folder / "loop").symlink_to(folder)
    dataset = open_dataset(folder)
    assert [episode.split for episode in dataset] == ["train"] * 3 + ["val", "train"]
    assert (dataset.format, dataset.cameras, dataset.record.rate_hz) == ("video", {"video": (32, 32)}, 10)
    assert dataset[0].actions.shape == (24, 0) and dataset[0].instruction == ""
    assert "1 of the 6 videos are only Git LFS pointers" in caplog.text


@pytest.mark.parametrize(
    ("entries", "shown"),
    [((0, 1, -1, 0), lambda image: np.rot90(image, -1)), ((-1, 0, 0, 1), np.fliplr), ((1, 0, 0, -1), np.flipud)],
    ids=["a phone held upright", "mirrored", "flipped"],
)
def test_the_display_matrix_is_applied(tmp_path, entries, shown):
    path = write_video(tmp_path / "phone.mp4", SCENE)
    plain, data, (a, b, c, d) = decoded(path), path.read_bytes(), np.multiply(entries, 2**16)
    at = data.index(b"tkhd") + 44
    path.write_bytes(data[:at] + struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 2**30) + data[at + 36 :])
    np.testing.assert_array_equal(open_dataset(path)[0].frames("video", [7])[0], shown(plain[7]))


def test_videos_at_several_rates_have_no_one_rate(tmp_path):
    for rate in (10, 60):
        write_video(tmp_path / f"{rate}.mp4", SCENE[:rate], rate=rate)
    dataset = open_dataset(tmp_path)
    assert dataset.record.rate_hz == 0 and "from 10 to 60 frames a second" in dataset.notes[0]


def test_frames_that_a_cut_hides_are_not_steps(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", SCENE, g="25", sc_threshold="0")
    with av.open(whole) as source, av.open(cut := tmp_path / "cut.mp4", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):  # As `ffmpeg -ss 0.7 -c copy` does.
            packet.pts, packet.dts = (time - round(0.7 / packet.time_base) for time in (packet.pts, packet.dts))
            packet.stream = stream
            target.mux(packet)
    episode = open_dataset(cut)[0]
    np.testing.assert_array_equal(episode.frames("video", range(len(episode))), decoded(whole)[7:])


@pytest.mark.parametrize("name", ["a.mp4", "streamable.mp4", "a.mkv", "a.avi"])
def test_a_truncated_video_stops_the_run_or_is_skipped(tmp_path, caplog, name):
    write_videos(tmp_path, [0])
    path = write_video(
        tmp_path / name, SCENE, container={"movflags": "faststart"} if "stream" in name else None, crf="5"
    )
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(UserError, match=f"{name} is not a readable video.*skip_damaged"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, skip_damaged=True)) == 1 and "skipped: 1." in caplog.text


@pytest.mark.parametrize("kind", ["b-frames.mp4", "av1.mp4"])
def test_damage_that_the_decoder_notices_is_never_concealed(tmp_path, kind):
    write_videos(tmp_path, [0])
    path = write_video(tmp_path / kind, SCENE, KINDS[kind][0], crf="5", **KINDS[kind][1])
    offset, size, _ = max(open_dataset(path).index["packets/video"][20:].tolist(), key=lambda packet: packet[1])
    data = bytearray(path.read_bytes())
    data[offset + size // 2 : offset + size] = bytes(size - size // 2)
    path.write_bytes(data)
    with pytest.raises(UserError, match=rf"in episode 0 \(.*{kind}\)"):
        open_dataset(tmp_path)[0].frames("video", range(60))
    assert len(open_dataset(tmp_path, skip_damaged=True)) == 1


def test_a_playlist_named_like_a_video_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4", SCENE)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UserError, match="not a readable video"):
        open_dataset(tmp_path / "list.mp4")


def test_a_video_past_the_size_limit_is_refused(tmp_path):
    with pytest.raises(UserError, match="limit is 8,192"):
        open_dataset(write_video(tmp_path / "wide.mp4", np.zeros((1, 16, 8200, 3), np.uint8)))


def test_the_cache_is_bounded_saves_decoding_and_changes_no_pixel(tmp_path, monkeypatch):
    path = write_video(tmp_path / "long.mp4", SCENE, g="250", sc_threshold="0")
    dataset, calls, decode = open_dataset(path), [], video.decode
    monkeypatch.setattr(video, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
    expected = np.stack([images.resize(frame, 16) for frame in decoded(path)])
    for capacity, fewest, most in [(0, 48, 48), (20 * 768, 20, 48), (60 * 768, 1, 6)]:
        cache = frames.FrameCache(capacity)
        calls.clear()
        for start in np.random.default_rng(0).permutation(48).tolist():
            steps = range(start, start + 13, 3)
            np.testing.assert_array_equal(
                cache.read(dataset[0], "video", steps, 16, neighbours=capacity > 20 * 768), expected[steps]
            )
        assert fewest <= len(calls) <= most and cache._frames.currsize <= capacity
    batch = next(iter(clip_batches(dataset, 2, size=16)))
    np.testing.assert_array_equal(batch["frames"], expected[batch["start"][:, None] + 3 * np.arange(5)])


def test_a_copy_of_a_video_is_the_same_episode_and_a_changed_one_is_not(tmp_path):
    folder = write_videos(tmp_path / "videos", range(2))
    shutil.copy(folder / "take 0.mp4", folder / "take 2.mp4")
    before = open_dataset(folder).ids
    write_videos(tmp_path, [7]).joinpath("take 7.mp4").replace(folder / "take 1.mp4")
    assert before[0] == before[2] and (open_dataset(folder).ids == before).tolist() == [True, False, True]


@needs_shared
def test_real_videos_equal_ffmpegs():
    dataset = open_dataset(SHARED / "droid_clips")
    assert (len(dataset), dataset.reserved.sum()) == (33, 12)
    for episode, path in zip(dataset, sorted((SHARED / "droid_clips").rglob("*.mp4"), key=str), strict=True):
        np.testing.assert_array_equal(episode.frames("video", range(1, len(episode), 9)), decoded(path)[1::9])
