"""`report`: one page, with no scripts and nothing to fetch."""

from pathlib import Path

import jinja2

from ..errors import InputError
from ..files import PathLike, write_file
from ..jobs import read_job
from .canvas import styled
from .comparison_report import comparison_sections
from .run_report import run_sections
from .search_report import search_sections

_KINDS = {
    "train": ("Run", run_sections),
    "search": ("Search", search_sections),
    "compare": ("Comparison", comparison_sections),
}


def report(folder: PathLike, out: PathLike | None = None) -> Path:
    """Write report.html for a run, a search or a comparison, finished or not."""
    source = Path(folder)
    path = Path(out) if out else source / "report.html"
    if path.suffix.lower() not in (".html", ".htm", ""):
        raise InputError(f"{path}: a report is a web page; end the name in .html. The figures are in result.json")
    job = read_job(source, *_KINDS)
    kind, build = _KINDS[job["kind"]]
    with styled():
        headline, sections = build(source)
    settings = {key: value for key, value in job["identity"].get("settings", {}).items() if value not in (None, {})}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ktg_fast", "reporting"), autoescape=True)
    page = environment.get_template("page.html").render(
        title=f"{kind}: {source.resolve().name}",
        data=Path(job["data"]).name,
        headline=headline,
        sections=sections,
        settings=settings | job["identity"].get("strategy", {}),
    )
    write_file(path, page.encode(errors="replace"))
    return path
