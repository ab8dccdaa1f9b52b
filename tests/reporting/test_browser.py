"""The report's page in Chromium, from a local file."""

import shutil
from pathlib import Path

import pytest

from argonne.report import main
from tests.reporting.sweeps import write_grid, write_run

pytestmark = pytest.mark.slow

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=[*OFFLINE, "--disable-gpu", "--no-first-run"])


@pytest.fixture
def show(browser, tmp_path, monkeypatch):
    """Opens the report of some runs. The page may ask for nothing else, and log no complaint."""
    monkeypatch.chdir(tmp_path)
    address = (tmp_path / "report.html").as_uri()
    page = browser.new_page(offline=True)
    seen = []
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: seen.append(message.text))

    def show(folders):
        assert main(folders) == 0
        page.goto(address)
        return page

    yield show
    page.close()
    assert seen == [address]


def test_the_ranking_the_edge_and_the_final_losses_are_shown(show):
    page = show(write_grid({0.01: 3.0, 0.002: 3.5, 0.1: 2.5}))
    best = page.locator("#ranking tr").nth(1).locator("td").all_inner_texts()
    assert best[:5] == ["1", "3", "2.5000 ± 0.1000", "1.2500 ± 0.0500", "0.1"]
    assert page.get_by_text("The best --lr is 0.1, at the grid's edge").is_visible()
    dots = [dot.bounding_box() for dot in page.locator("#ranking circle").all()]
    assert dots[0]["x"] < dots[1]["x"] < dots[2]["x"] and dots[0]["y"] < dots[1]["y"] < dots[2]["y"]
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator("html").evaluate("root => root.scrollWidth") == width


def test_a_click_changes_what_the_loss_is_plotted_against(show):
    page = show(write_grid({0.01: 3.0}))
    for choice, axis in (("tokens", "tokens"), ("FLOPs", "FLOPs"), ("time", "minutes"), ("steps", "step")):
        page.get_by_role("radio", name=choice).check()
        shown = [chart.get_attribute("aria-label") for chart in page.locator("#curves .wide svg:visible").all()]
        assert shown == [f"Loss by {axis}", f"Validation by {axis}"]


def test_a_swept_setting_s_text_stays_text(show):
    page = show([write_run(Path(f"{MARKUP}{loss}"), loss, **{MARKUP: f"{MARKUP}{loss}"}) for loss in (3, 4)])
    assert page.locator("img").count() == 0
    assert page.locator("#ranking th").all_inner_texts()[-2] == MARKUP
