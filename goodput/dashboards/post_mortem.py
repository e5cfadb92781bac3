"""The report as a document to forward. It never shows the command line, which can hold secrets."""

from pathlib import Path

from goodput.dashboards import html_report, markdown_report
from goodput.dashboards.targets import run_name
from goodput.ledger.books import Books
from goodput.publish import publish
from goodput.rundir import RunDir


def render(run_dir: RunDir, books: Books, form: str) -> str:
    """`form` is `markdown` or `html`."""
    renderer = html_report.render if form == "html" else markdown_report.render
    return renderer(run_name(run_dir), books)


def write(run_dir: RunDir, books: Books) -> Path:
    """Put both forms in the run directory, and return the page."""
    page = run_dir.path / "report.html"
    for path, form in ((page.with_suffix(".md"), "markdown"), (page, "html")):
        publish(path, f"{render(run_dir, books, form)}\n".encode())
    return page
