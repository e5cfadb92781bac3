"""The post-mortem, as a real browser and a real Markdown parser read it."""

import contextlib
import io
import os
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from benchmarks.reports import long_run
from goodput.cli.main import main
from goodput.dashboards.reports import charts, html_report, markdown_report
from goodput.ledger import events as e
from tests.support.ledgers import TEN_STEPS, crash, eventful, fold, launched, started, steps, store

MARKUP = "</pre></title><img src=x><script>1</script>\"'&amp; ``` | [a](b) *c* _d_ ~~e~~ www.f.org\n# g\n````\n\x1b[2Jé"


def report(folder, form):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["report", str(folder), "--format", form]) == 0
    return out.getvalue()


@pytest.fixture(scope="module")
def browser(require):
    require("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            chromium_sandbox=os.geteuid() != 0,
            args=["--disable-background-networking"],
        )


@contextlib.contextmanager
def opened(browser, folder, **options):
    """The page must ask for nothing but itself, log nothing, and fit its window."""
    file, heard = folder / "page.html", []
    file.write_text(report(folder, "html"))
    with browser.new_page(offline=True, **options) as page:
        for kind in ("console", "pageerror", "request"):
            page.on(kind, lambda event: heard.append(getattr(event, "url", event)))
        page.goto(file.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        yield page
    assert heard == [file.as_uri()]


def test_the_page_opens_offline_in_light_and_dark_with_everything_on_it(browser, tmp_path):
    store(tmp_path, *eventful())
    backgrounds = set()
    for scheme, width in (("light", 1200), ("dark", 390)):
        with opened(browser, tmp_path, color_scheme=scheme, viewport={"width": width, "height": 800}) as page:
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            titles = [title.split()[0] for title in page.locator("h2").all_text_contents()]
            assert titles == [
                "Incidents",
                "Time",
                "What",
                "Roles",
                "RL",
                "Timeline",
                "Cost",
                "From",
                "Actors",
                "Phases",
            ]
            assert all(line.bounding_box()["width"] > 100 for line in page.locator("path.line.step").all())
            page.locator("a.mark circle").first.click(force=True)
            incident = page.locator("details:target").inner_text()
            assert all(fact in incident for fact in ("rank 3", "detection 4.00 s", "restore 2.00 s", "10 steps lost"))
    assert len(backgrounds) == 2


def test_text_from_a_job_stays_text_on_the_page(browser, tmp_path):
    tags = "[...document.querySelectorAll('*')].map(each => each.tagName)"
    with opened(browser, store(tmp_path / "plain", *eventful())) as page:
        plain = page.evaluate(tags)
    with opened(browser, store(tmp_path / "<b>run", *eventful(MARKUP))) as page:
        assert page.evaluate(tags) == plain
        assert page.locator("pre").text_content() == MARKUP.replace("\x1b", "\\x1b")
        assert page.title().startswith("<b>run")


def test_a_figures_colour_follows_its_rating_which_is_also_a_word(browser, tmp_path):
    shown = []
    for startup in (1182, 18, 1):
        events = [launched(0), started(0), e.Resumed(time=startup, step=0, source="none"), *steps(startup, 100)]
        with opened(browser, store(tmp_path / str(startup), *events, e.Ended(time=0, status="succeeded"))) as page:
            figure = page.locator(".figures b").first
            colour = figure.evaluate("each => getComputedStyle(each).color")
            red, green, _ = map(int, re.findall(r"\d+", colour))
            shown.append((figure.inner_text(), green > red, colour))
    assert [each[:2] for each in shown] == [("7.8% poor", False), ("84.7% fair", False), ("99.0% good", True)]
    assert len({colour for *_, colour in shown}) == 3


def test_a_long_runs_page_stays_legible(browser, tmp_path):
    with opened(browser, store(tmp_path, *long_run(days=0.3, nodes=300, incidents=60))) as page:
        assert (page.locator("details").count(), page.locator("details[open]").count()) == (60, 1)
        assert page.evaluate("document.body.scrollHeight") < 3000


def parsed(text):
    blocks = MarkdownIt("gfm-like", {"linkify": False}).parse(markdown_report.render(text, fold(*eventful(text))))
    return [token for block in blocks for token in (block, *(block.children or ()))]


@given(st.just(MARKUP) | st.text("\\`*_[]()<>|&~#!:-=+.1 a\n\r", max_size=12).map("x{}x".format))
def test_text_from_a_job_stays_text_in_markdown(text):
    def structure(tokens):
        return [token.type for token in tokens if token.type not in ("text", "text_special")]

    tokens = parsed(text)
    assert structure(tokens) == structure(parsed("plain"))
    assert any(token.content == " ".join(text.split()).replace("\x1b", "\\x1b") for token in tokens)


@pytest.mark.parametrize("form", ["text", "json", "markdown", "html"])
def test_no_form_shows_the_command_line_or_a_control_character(form, tmp_path):
    text = report(store(tmp_path, *eventful(MARKUP)), form)
    assert "SECRET" not in text and "\x1b" not in text
    assert "exposed" in text and "Overlap communication" in text


@pytest.mark.parametrize(
    "events",
    [
        [],
        [launched(0)],
        [launched(5), started(5), crash(5, action="stop"), e.Ended(time=5, status="failed")],
        [launched(0), started(1, observed=False), e.Ended(time=9, status="succeeded")],
        [*TEN_STEPS, *(e.Worked(time=21 + k, steps=1, seconds=1, loss=(-1) ** k * 1e308) for k in range(2))],
        [*TEN_STEPS, e.Worked(time=21, steps=1, seconds=1, loss=0.0), e.Alive(time=1e18), crash(1e18)],
    ],
)
def test_odd_runs_have_a_post_mortem_too(events):
    for render in (html_report.render, markdown_report.render):
        text = render("odd", fold(*events))
        assert "Runtime goodput" in text and "nan" not in text


@pytest.mark.parametrize("render", [html_report.render, markdown_report.render])
def test_a_failed_runs_post_mortem_opens_with_its_cause(render):
    accounting = fold(*TEN_STEPS, crash(20, cause="device_assert", action="stop"), e.Ended(time=21, status="failed"))
    assert "crash (device_assert)" in render("run", accounting).partition("Runtime goodput")[0]


@given(st.floats(-1e30, 1e30), st.floats(0, 1e30))
def test_an_axis_encloses_its_range_in_a_few_steps(low, extent):
    values, slack = charts.round_values(low, low + extent, 4), 1e-9 * (abs(low) + extent) + 1e-20
    assert values[0] - slack <= low <= low + extent <= values[-1] + slack
    assert 2 <= len(set(values)) <= 7
