"""The HTML report in a real Chromium."""

import os
import shutil

import pytest
from applications import classifier, cropped, eager, normalised, photo
from graphs import change_weight, mlp
from report.test_report import HOSTILE, diverged

import divergence as dv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path and not os.environ.get("DIVERGENCE_REQUIRE_TOOLS"):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def visit(browser, report, path, scheme="light"):
    """Open a saved report; return the page and all that it fetched or popped up."""
    report.save(path)
    page, events = browser.new_page(color_scheme=scheme), []
    page.on("request", lambda request: events.append(request.url))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.goto(path.as_uri())
    return page, events


@pytest.mark.parametrize(("scheme", "ink"), [("light", "0, 0, 0"), ("dark", "255, 255, 255")])
def test_report_is_readable_offline_and_inert(browser, scheme, ink, tmp_path):
    page, events = visit(browser, diverged(HOSTILE), tmp_path / "r.html", scheme)
    assert events == [(tmp_path / "r.html").as_uri()]
    assert "<script>alert(1)</script>" in page.locator("table").first.inner_text()
    assert page.locator("svg text").first.evaluate("e => getComputedStyle(e).fill") == f"rgb({ink})"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    second = page.locator(".dv-suspect").nth(1)
    assert not second.get_by_label("Heat map").is_visible()
    second.locator("summary").click()
    assert second.get_by_label("Heat map").is_visible()


def test_page_stays_small_with_ten_thousand_nodes(browser, tmp_path):
    model, feeds = mlp(layers=3400, width=4)
    report = dv.find_first_divergence(model, change_weight(model, "w3398", lambda w: w * 2), feeds)
    assert len(report.rows()) > 10_000
    page, _ = visit(browser, report, tmp_path / "r.html")
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    assert (tmp_path / "r.html").stat().st_size < 100_000


def test_both_images_are_shown(browser, tmp_path):
    module, session = classifier()
    report = dv.find_first_divergence(
        lambda image: eager(module, normalised(cropped(image))),
        lambda image: session.run(None, {"x": normalised(image.resize((40, 40)))})[0],
        photo(),
    )
    page, _ = visit(browser, report, tmp_path / "r.html")
    assert page.locator("figure img").evaluate_all("all => all.map(e => e.naturalWidth)") == [
        40,
        40,
    ]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
