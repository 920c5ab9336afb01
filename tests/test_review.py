"""The review page's server, and the page itself in headless Chromium."""

import contextlib
import http.client
import json
import os
import shutil
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from robointer_jax import open_annotations, open_project
from robointer_jax.annotate.server import listening
from tests import tabletop
from tests.helpers import running
from tests.tabletop import CONTACT, OPTIONS, SIZE

HOSTILE = '<img src=x onerror="document.title=1"></script>"\'&amp;'


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tabletop.write_tabletop(tmp_path_factory.mktemp("data") / "<b>table", instruction=HOSTILE)


@pytest.fixture
def project(data, tmp_path):
    with open_project(data, tmp_path / "work", **OPTIONS) as project:
        project.measurer.tracker = tabletop.track_red
        yield project


@pytest.fixture
def address(project):
    with running(listening(project, 0)) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("REQUIRE_CHROMIUM") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def tab(browser, address):
    context, errors = browser.new_context(viewport={"width": 1200, "height": 760}), []
    expect.set_options(timeout=20_000)

    def opened():
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.goto(address)
        expect(page.locator("#view")).to_have_attribute("data-frame", "0")
        return page

    yield opened
    context.close()
    assert not errors


def ask(address, path, method="GET", body=None, **headers):
    url = urllib.parse.urlsplit(address)
    with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
        connection.request(method, path if path.startswith("/") else url.path + path, body, headers)
        return (response := connection.getresponse()).status, response.read()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator("#saved")).to_have_text("Saved")


def click(page, point, frame, **options):
    expect(page.locator("#view")).to_have_attribute("data-frame", str(frame))
    area = page.locator("#view").bounding_box()
    x, y = np.divide(point, SIZE) * [area["width"], area["height"]]
    page.locator("#view").click(position={"x": x, "y": y}, **options)


def test_the_server_answers_only_its_own_page_about_its_own_dataset(project, address):
    assert address.startswith("http://127.0.0.1:")
    episode = f"episodes/{next(iter(project.summaries))}"
    marks = json.loads(ask(address, episode)[1])["marks"]
    edit = json.dumps({"revision": 0, "marks": marks | {"verdict": "rejected"}})
    for path in (
        "/",
        "/episodes",
        "../annotations.json",
        "episodes/..%2Fannotations",
        "..%2Fserver.py",
        f"{episode}/frames/48",
    ):
        assert ask(address, path)[0] == 404
    assert ask(address, "episodes", Host="rebound.example:80")[0] == 403
    for origin in ("http://elsewhere.example", "null", "http://127.0.0.1:1"):
        assert ask(address, episode, "PUT", edit, Origin=origin)[0] == 403
    assert ask(address, episode, "POST", edit)[0] == 405 and ask(address, episode, "PUT", " " * 2**20 + edit)[0] == 413
    for bad in ({"clips": marks["clips"][::-1]}, {"clicks": [{"frame": 99, "x": 0, "y": 0}]}, {"verdict": "fine"}):
        assert ask(address, episode, "PUT", json.dumps({"revision": 0, "marks": marks | bad}))[0] == 400
    assert ask(address, episode, "PUT", "[" * 9999)[0] == 400 and len(open_annotations(project.folder.path)) == 3
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(lambda _: ask(address, episode, "PUT", edit)[0], range(6))) == [200] + [409] * 5
    assert len(open_annotations(project.folder.path)) == 2


def test_a_review_by_keyboard_is_saved_edit_by_edit(project, tab):
    def saved():
        return open_annotations(project.folder.path)[0]

    page = tab()
    expect(page.locator("#instruction")).to_have_value(HOSTILE)
    expect(page.locator("#dataset")).to_have_text("<b>table")
    press(page, "Shift+ArrowRight", "ArrowLeft", "c")
    assert [clip.start for clip in saved().clips][:2] == [0, 9] and saved().contacts[0][::2][:2] == (9, CONTACT)
    press(page, "ArrowRight", "t", "s", "t", "w", "Enter", "e")
    page.keyboard.type(HOSTILE)
    press(page, "Enter")
    assert saved().clips[1][2:4] == (HOSTILE, "twist") and saved().contacts[0].frame == 10
    expect(page.locator("#timeline .current")).to_have_text(HOSTILE)
    assert page.locator("img").count() == 0 and page.title() == "Review <b>table"
    press(page, "m")
    assert len(saved().clips) == 3 and saved().clips[0].subtask == HOSTILE
    press(page, "z", "z")
    assert len(saved().clips) == 4 and saved().clips[1].subtask == ""
    press(page, "a")
    expect(page.locator("#place")).to_have_text("Frame 0 of 48")
    press(page, "r")
    expect(page.locator("#counts")).to_have_text("1 accepted, 1 rejected, 1 open")
    assert open_annotations(project.folder.path).names == ["episode_000000", "episode_000002"]


def test_a_click_is_tracked_while_the_review_goes_on(project, tab):
    released = threading.Event()

    def slow(*arguments):
        for frame, mask in tabletop.track_red(*arguments):
            yield frame, mask
            assert released.wait(60)

    project.measurer.tracker = slow
    page, corner = tab(), tabletop.block_corners(0)[0]
    click(page, corner + 5, 0, modifiers=["Shift"])
    expect(page.locator("#problem")).to_contain_text("needs one on it")
    click(page, corner + 5, 0)
    expect(page.locator("#work")).to_have_text("Tracking object 1: 1 of 48 frames.")
    press(page, "g")
    click(page, tabletop.hand_path(0)[0], 0)
    press(page)
    on_block, on_hand = project.sheet(next(iter(project.summaries))).marks.clicks
    np.testing.assert_allclose(np.multiply([on_block.x, on_block.y], SIZE), corner + 5, atol=0.5)
    assert (on_block.object, on_hand.object) == (1, 0)
    released.set()
    expect(page.locator("#work")).to_have_text("")
    expect(page.locator("#camera")).to_contain_text("It has 1.")
    (left, _), (_, bottom) = project.annotation(0).object_boxes[0]
    yellow = f"""() => {{
        const view = document.getElementById("view");
        const [x, y] = [view.width * {left + 0.05}, view.height * {bottom}];
        const [red, green] = view.getContext("2d").getImageData(x, y, 1, 1).data;
        return red > 200 && green > 150;
    }}"""
    assert any(page.evaluate(yellow) or page.wait_for_timeout(100) for _ in range(100))


def test_a_new_click_goes_before_tracking_that_is_under_way(project, tab):
    calls, has_second = [], threading.Event()

    def slow(*arguments):
        calls.append(call := len(calls))
        for frame, mask in tabletop.track_red(*arguments):
            yield frame, mask
            has_second.set() if call else has_second.wait(0.3)
        calls.append(f"{call} done")

    project.measurer.tracker, page = slow, tab()
    click(page, (50, 50), 0)
    expect(page.locator("#work")).to_contain_text("Tracking")
    press(page, "n")
    expect(page.locator("#work")).to_have_text("")
    click(page, (50, 50), 0)
    assert has_second.wait(20)
    press(page, "p")
    assert any(project.annotation(0).masks or page.wait_for_timeout(100) for _ in range(200))
    assert calls == [0, 1, "1 done", "0 done"]


def test_shortcuts_work_after_a_menu_and_an_idle_key_keeps_the_verdict(project, tab):
    page = tab()
    page.locator("#skill").dispatch_event("pointerdown")
    page.locator("#skill").focus()
    page.locator("#skill").select_option("push")
    press(page, "ArrowRight", "t")
    assert project.annotation(0).clips[0].skill == "push" and project.annotation(0).contacts[0].frame == 1
    press(page, "a")
    expect(page.locator("#place")).to_have_text("Frame 0 of 48")
    press(page, "p")
    expect(page.locator("#verdict")).to_have_text("accepted")
    press(page, "1")
    expect(page.locator("#verdict")).to_have_text("accepted")
    press(page, "2")
    expect(page.locator("#verdict")).to_have_text("open")


def test_two_tabs_cannot_overwrite_each_other(project, tab):
    first, second = tab(), tab()
    second.route("**/status", lambda route: route.abort())  # So that it does not hear of the first one's edit in time.
    press(first, "ArrowRight", "t")
    second.keyboard.press("u")
    expect(second.locator("#problem")).to_contain_text("changed elsewhere")
    expect(second.locator("#saved")).to_have_text("Not saved")
    assert project.annotation(0).contacts[0].frame == 1 and project.annotation(0).clips[0].finished
    second.unroute("**/status")
    second.locator("#reload").click()
    expect(second.locator("#range")).to_have_text("Frames 0 to 20, contact at 1")
    press(second, "t")
    expect(first.locator("#range")).to_contain_text("contact at 0")


def test_an_edit_waits_for_a_server_that_does_not_answer(project, tab):
    page = tab()
    page.route("**/episodes/*", lambda route: route.abort())
    page.keyboard.press("t")
    expect(page.locator("#problem")).to_contain_text("does not answer")
    page.unroute("**/episodes/*")
    press(page)
    assert project.annotation(0).contacts[0].frame == 0
