"""Fills the templates in page/. A page holds all that it needs, and its policy lets only its own two scripts run."""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from recipes.core.errors import UserError
from recipes.report.charts import Chart, is_charted, job_curves, run_charts, sweep_charts
from recipes.report.headline import tiles
from recipes.report.ranking import Job, Ranking
from recipes.report.records import ReportedRun, read_evaluations, read_groups, read_metrics
from recipes.run_folder.folder import REPORT
from recipes.system.secrets import hide_in_tree
from recipes.terminal.console import plain

if TYPE_CHECKING:
    from jinja2 import Environment

_PAGE = Path(__file__).with_name("page")
_COLOURS = 8  # as many as page/style.css has; the jobs ranked below them are grey


@dataclass(frozen=True)
class Page:
    html: str
    warnings: list[str]


def run_page(run: ReportedRun) -> Page:
    warnings = list(run.damage)
    metrics, evaluations = read_metrics(run.folder, is_charted, warnings), read_evaluations(run.folder, warnings)
    if "loss" in metrics and (gaps := metrics["loss"].gaps):
        warnings.append(f"the loss was not finite at {len(gaps):,} of the logged steps, first at step {gaps[0]:,}.")
    return _page(
        "run",
        run.folder,
        run_charts(metrics),
        warnings,
        run=run,
        tiles=list(tiles(run, metrics)),
        counts=run.audit.counts if run.audit else run.summary.data if run.summary else None,
        evaluations=evaluations,
        groups=read_groups(run.folder, warnings),
        sections=_sections(run.settings | {f"versions.{name}": one for name, one in run.outline.versions.items()}),
    )


def sweep_page(folder: Path, ranking: Ranking) -> Page:
    warnings, rows, curves = list(ranking.warnings), [], []
    for number, job in enumerate(ranking.jobs, 1):
        colour = f"series-{number}" if number <= _COLOURS else "series-rest"
        damage: list[str] = []
        metrics = read_metrics(job.run.folder, is_charted, damage) if job.run else {}
        warnings += [f"{ranking.label(job)}: {note}" for note in damage]
        curves.append(job_curves(metrics, _as_text(ranking.label(job)), colour, len(ranking.jobs)))
        rows.append({"job": job, "colour": colour if metrics else None, "link": _link(job)})
    first = next((job.run for job in ranking.jobs if job.run and job.run.settings), None)
    shared = {
        key: value
        for key, value in (first.settings if first else {}).items()
        if all(job.run.settings.get(key) == value for job in ranking.jobs if job.run and job.run.settings)
    }
    charts = sweep_charts(curves)
    return _page("sweep", folder, charts, warnings, ranking=ranking, rows=rows, first=first, sections=_sections(shared))


def _link(job: Job) -> str | None:
    has_page = job.run and (job.run.folder / REPORT).is_file()
    return f"./{quote(job.run.folder.name, errors='surrogateescape')}/{REPORT}" if job.run and has_page else None


def _sections(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}
    for key, value in hide_in_tree(settings).items():
        section, _, name = key.partition(".")
        sections.setdefault(section if name else "run", {})[name or section] = value
    return sections


def _page(template: str, folder: Path, charts: Sequence[Chart], warnings: list[str], **content: Any) -> Page:
    scripts = _scripts() if charts else ()
    html = (
        _environment()
        .get_template(f"{template}.html.jinja")
        .render(
            name=folder.resolve().name,
            written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
            warnings=warnings,
            charts=charts,
            chart_data=[vars(chart) | {"curves": list(map(vars, chart.curves))} for chart in charts],
            scripts=scripts,
            script_hashes=[base64.b64encode(hashlib.sha256(one.encode()).digest()).decode() for one in scripts],
            **content,
        )
    )
    return Page(html, warnings)


@functools.cache
def _scripts() -> tuple[str, str]:
    """Bokeh draws in the browser. Its Python side would add over a second to every run, so it is never imported."""
    spec = importlib.util.find_spec("bokeh")
    if spec is None or spec.origin is None:
        raise UserError("a report's charts need Bokeh. Install it with `pip install bokeh`.")
    bundle = Path(spec.origin).parent / "server" / "static" / "js" / "bokeh.min.js"
    return bundle.read_text(encoding="utf-8"), (_PAGE / "charts.js").read_text(encoding="utf-8")


@functools.cache
def _environment() -> Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": _figure, "setting": _setting}
    return environment


def _as_text(value: Any) -> Any:
    """As in the terminal, tokens are hidden, and control characters and lone surrogates are spelt out."""
    is_own_markup = hasattr(value, "__html__")
    return value if is_own_markup else plain(value).plain.encode(errors="backslashreplace").decode()


def _figure(value: float | None, spec: str = ",") -> str:
    return "" if value is None else format(value, spec)


def _setting(value: Any) -> str:
    """As it would be typed."""
    if isinstance(value, list):
        return f"[{', '.join(map(_setting, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
