"""Fills the HTML templates in page/.

A page embeds everything that it needs, and its content security policy lets only its own two scripts run.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.util
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from recipes.core.errors import UserError
from recipes.report.charts import Chart, is_charted, job_curves, run_charts, sweep_charts
from recipes.report.headline import headline_tiles
from recipes.report.ranking import Job, Ranking
from recipes.report.records import ReportedRun, read_evaluations, read_metrics, read_sampled_groups
from recipes.run_folder.folder import REPORT
from recipes.run_folder.schema import DataCounts
from recipes.system.secrets import hide_in_tree
from recipes.terminal.console import plain

if TYPE_CHECKING:
    from jinja2 import Environment

_TEMPLATES = Path(__file__).with_name("page")
_COLOUR_COUNT = 8  # page/style.css has this many colours for jobs. The jobs that rank lower are grey


@dataclass(frozen=True)
class Page:
    """A finished report, and the warnings that it shows."""

    html: str
    warnings: list[str]


@dataclass(frozen=True)
class _JobRow:
    """A row in the table of a sweep's page."""

    job: Job
    colour: str | None  # of the job's curves, if it has any
    link: str | None  # to the job's own report, if it has one


def run_page(run: ReportedRun) -> Page:
    """Return the page of one run. This also reads the run's metrics, evaluations and sampled replies."""
    warnings = list(run.damage)
    metrics = read_metrics(run.folder, is_charted, warnings)
    evaluations = read_evaluations(run.folder, warnings)
    if "loss" in metrics and metrics["loss"].gaps:
        gaps = metrics["loss"].gaps
        warnings.append(f"the loss was not finite at {len(gaps):,} of the logged steps, first at step {gaps[0]:,}.")
    groups = read_sampled_groups(run.folder, warnings)

    versions = {f"versions.{package}": version for package, version in run.outline.versions.items()}
    return _render(
        "run",
        run.folder,
        run_charts(metrics),
        warnings,
        run=run,
        tiles=headline_tiles(run, metrics),
        counts=_data_counts(run),
        evaluations=evaluations,
        groups=groups,
        sections=_group_by_section(run.settings | versions),
    )


def _data_counts(run: ReportedRun) -> DataCounts | None:
    """Return what became of a run's rows, from its audit or else from its summary."""
    if run.audit:
        return run.audit.counts
    if run.summary:
        return run.summary.data
    return None


def sweep_page(folder: Path, ranking: Ranking) -> Page:
    """Return the page of a sweep: a table of its jobs, their curves laid over each other, and their shared settings."""
    warnings = list(ranking.warnings)
    rows = []
    curves_of_jobs = []
    for position, job in enumerate(ranking.jobs, 1):
        label = ranking.label(job)
        colour = f"series-{position}" if position <= _COLOUR_COUNT else "series-rest"

        metrics = {}
        if job.run:
            damage: list[str] = []
            metrics = read_metrics(job.run.folder, is_charted, damage)
            warnings.extend(f"{label}: {warning}" for warning in damage)

        curves_of_jobs.append(job_curves(metrics, _as_safe_text(label), colour, len(ranking.jobs)))
        shown_colour = colour if metrics else None
        rows.append(_JobRow(job, shown_colour, _link_to_report(job)))

    runs_with_settings = [job.run for job in ranking.jobs if job.run and job.run.settings]
    first_run = None
    shared_settings = {}
    if runs_with_settings:
        first_run = runs_with_settings[0]
        shared_settings = _shared_settings(runs_with_settings)

    return _render(
        "sweep",
        folder,
        sweep_charts(curves_of_jobs),
        warnings,
        ranking=ranking,
        rows=rows,
        first=first_run,
        sections=_group_by_section(shared_settings),
    )


def _shared_settings(runs: Sequence[ReportedRun]) -> dict[str, Any]:
    """Return the settings of the first run that have the same value in every run."""
    shared = {}
    for key, value in runs[0].settings.items():
        if all(run.settings.get(key) == value for run in runs):
            shared[key] = value
    return shared


def _link_to_report(job: Job) -> str | None:
    """Return the URL of a job's own report, relative to the sweep's page, or None if the job has no report."""
    if job.run is None or not (job.run.folder / REPORT).is_file():
        return None
    folder_name = quote(job.run.folder.name, errors="surrogateescape")
    return f"./{folder_name}/{REPORT}"


def _group_by_section(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Group settings by the first part of their dotted keys, and hide any secrets among their values.

    `train.seed` becomes `seed` in the section `train`. A key without a dot goes into the section `run`.
    """
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in hide_in_tree(settings).items():
        first_part, _, rest = key.partition(".")
        if rest:
            sections[first_part][rest] = value
        else:
            sections["run"][first_part] = value
    return dict(sections)


def _render(template_name: str, folder: Path, charts: Sequence[Chart], warnings: list[str], **variables: Any) -> Page:
    """Fill a template in page/ with its own `variables`, and with the title, charts and warnings of every page."""
    scripts = _chart_scripts() if charts else ()
    template = _template_environment().get_template(f"{template_name}.html.jinja")
    html = template.render(
        name=folder.resolve().name,
        written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        warnings=warnings,
        charts=charts,
        chart_data=[_chart_as_json(chart) for chart in charts],
        scripts=scripts,
        script_hashes=[_script_hash(script) for script in scripts],
        **variables,
    )
    return Page(html, warnings)


def _chart_as_json(chart: Chart) -> dict[str, Any]:
    """Return a chart as dictionaries for page/charts.js. Unlike `dataclasses.asdict`, this copies no points."""
    curves = [vars(curve) for curve in chart.curves]
    return vars(chart) | {"curves": curves}


def _script_hash(script: str) -> str:
    """Return the hash by which a content security policy allows an inline script to run."""
    digest = hashlib.sha256(script.encode()).digest()
    return base64.b64encode(digest).decode()


@functools.cache
def _chart_scripts() -> tuple[str, str]:
    """Return the source of the two scripts that draw the charts in the browser: Bokeh's bundle, and page/charts.js.

    Bokeh's Python package is only located. Importing it would add over a second to every run.
    """
    spec = importlib.util.find_spec("bokeh")
    if spec is None or spec.origin is None:
        raise UserError("a report's charts need Bokeh. Install it with `pip install bokeh`.")
    bundle = Path(spec.origin).parent / "server" / "static" / "js" / "bokeh.min.js"
    return bundle.read_text(encoding="utf-8"), (_TEMPLATES / "charts.js").read_text(encoding="utf-8")


@functools.cache
def _template_environment() -> Environment:
    """Return the Jinja environment for page/, which escapes every value that a template prints."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_safe_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = _format_number
    environment.filters["setting"] = _format_setting
    return environment


def _as_safe_text(value: Any) -> Any:
    """Return a value as text, with access tokens hidden, and control characters and lone surrogates spelt out.

    The terminal shows text in the same way. Markup that the templates made themselves is returned unchanged.
    """
    if hasattr(value, "__html__"):
        return value
    text = plain(value).plain
    return text.encode(errors="backslashreplace").decode()


def _format_number(value: float | None, spec: str = ",") -> str:
    """Return a number in the format `spec`, or an empty string for None."""
    if value is None:
        return ""
    return format(value, spec)


def _format_setting(value: Any) -> str:
    """Return the value of a setting as it would be typed on the command line, such as `null`, `true` or `[1, 2]`."""
    if isinstance(value, list):
        items = ", ".join(_format_setting(item) for item in value)
        return f"[{items}]"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
