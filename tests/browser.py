"""Open a local page in a real Chromium."""

import base64
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def open_page(path, width=1280):
    """Yield Playwright's page. A script error, a dialog or a request for any other file fails the test."""
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if executable is None:
        pytest.skip("no Chromium on PATH")
    api = pytest.importorskip("playwright.sync_api")
    problems = []
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS)
        try:
            page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
            page.on("pageerror", lambda error: problems.append(str(error)))
            page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
            page.on(
                "request", lambda request: request.is_navigation_request() or problems.append(request.url)
            )
            page.goto(path.resolve().as_uri())
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            yield page
        finally:
            browser.close()
    assert not problems


# Selectors of what a reader cannot see without scrolling sideways, or without a hint to do so.
_CLIPPED = """() => [...document.querySelectorAll("figure:not(.overflowing) td, p, li, pre, img")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth + 1)
    .map((element) => element.outerHTML)"""
_UNDEFINED = (
    """() => [...document.querySelectorAll("th.number:not([title])")].map((cell) => cell.textContent)"""
)
_FIGURE_LINKS = """() => [...document.querySelectorAll("figure")]
    .map((figure) => [figure.className, figure.querySelector(".links").innerText])"""
SELF_EVIDENT_HEADINGS = {"seed", "id", "count", "documents", "words", "bytes", "text", "size", "tokens"}
MIN_CHART_TEXT_PIXELS = 9


def verify_copied_report(page, path, copy, corpus):
    """Copy the directory of the report `path` to `copy`, and verify each linked page there at both widths.

    `corpus` is what the pages must name under their titles. Return the paths of all linked files.
    """
    shutil.copytree(path.parent, copy)
    pending, linked = [copy / path.name], {copy / path.name}
    while pending:
        page.goto(pending.pop().as_uri())
        assert corpus in page.inner_text("#subtitle")
        assert set(page.evaluate(_UNDEFINED)) <= SELF_EVIDENT_HEADINGS
        _verify_layout(page)
        for target in _list_link_targets(page) - linked:
            assert target.is_relative_to(copy)
            assert target.stat().st_size
            linked.add(target)
            pending += [target] * (target.suffix == ".html")
    page.goto(path.as_uri())
    return linked


def _verify_layout(page):
    backgrounds = set()
    for width, scheme in ((390, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        page.reload()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(_CLIPPED) == []
        assert width > 390 or not page.locator(".overflowing").count()
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for source, pixels in page.evaluate(
            "[...document.images].map((image) => [image.currentSrc, image.width])"
        ):
            svg = base64.b64decode(source.partition(",")[2]).decode()
            scale = pixels / float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
            assert scale * min(map(float, re.findall(r"font-size: ([\d.]+)px", svg))) >= MIN_CHART_TEXT_PIXELS
    assert len(backgrounds) == 2


def _list_link_targets(page):
    """Return the files that `page` links to, after verifying its contents and the links of each figure."""
    for kind, labels in page.evaluate(_FIGURE_LINKS):
        assert labels.split() == ("PDF PNG CSV LaTeX" if kind == "chart" else "CSV LaTeX Markdown").split()
    if (section_count := page.locator("h2").count()) >= 3:
        assert page.locator("nav a").count() == section_count
        page.locator("nav a").last.click()
        assert page.text_content("h2:target") == page.locator("nav a").last.text_content()
    links = page.evaluate("[...document.links].filter((link) => !link.hash).map((link) => link.href)")
    return set(map(Path.from_uri, links))


def read_column(page, table, heading):
    """Return the cell texts under `heading` in the table with the id `table`, from top to bottom."""
    index = page.locator(f"[id='{table}'] th").all_text_contents().index(heading)
    return page.locator(f"[id='{table}'] td:nth-child({index + 1})").all_text_contents()


def sort_by(page, table, heading):
    page.locator(f"[id='{table}']").get_by_role("button").get_by_text(heading, exact=True).click()
