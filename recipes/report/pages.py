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

from recipes.core.errors import UserError
from recipes.report.charts import Chart, is_charted, run_charts
from recipes.report.coverage import coverage_of
from recipes.report.differences import format_setting
from recipes.report.headline import headline_tiles
from recipes.report.records import ReportedRun, read_evaluations, read_metrics, read_sampled_groups
from recipes.report.suspects import read_suspects
from recipes.run_folder.schema import DataCounts
from recipes.system.secrets import hide_in_tree
from recipes.terminal.console import plain

if TYPE_CHECKING:
    from jinja2 import Environment

_TEMPLATES = Path(__file__).with_name("page")


@dataclass(frozen=True)
class Page:
    """A finished report, and the warnings that it shows."""

    html: str
    warnings: list[str]


def run_page(run: ReportedRun) -> Page:
    """Return the page of one run. This also reads the run's metrics, evaluations, sampled replies and suspects."""
    warnings = list(run.damage)
    metrics = read_metrics(run.folder, is_charted, warnings)
    evaluations = read_evaluations(run.folder, warnings)
    if "loss" in metrics and metrics["loss"].gaps:
        gaps = metrics["loss"].gaps
        warnings.append(f"the loss was not finite at {len(gaps):,} of the logged steps, first at step {gaps[0]:,}.")
    groups = read_sampled_groups(run.folder, warnings)
    suspects = read_suspects(run.folder, warnings)

    versions = {f"versions.{package}": version for package, version in run.outline.versions.items()}
    return render(
        "run",
        run.folder,
        run_charts(metrics),
        warnings,
        run=run,
        tiles=headline_tiles(run, metrics),
        counts=_data_counts(run),
        evaluations=evaluations,
        groups=groups,
        suspects=suspects,
        sections=group_by_section(run.settings | versions),
    )


def _data_counts(run: ReportedRun) -> DataCounts | None:
    """Return what became of a run's rows, from its audit or else from its summary."""
    if run.audit:
        return run.audit.counts
    if run.summary:
        return run.summary.data
    return None


def group_by_section(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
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


def render(template_name: str, folder: Path, charts: Sequence[Chart], warnings: list[str], **variables: Any) -> Page:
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
        finalize=as_safe_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["coverage"] = coverage_of
    environment.filters["figure"] = _format_number
    environment.filters["setting"] = format_setting
    return environment


def as_safe_text(value: Any) -> Any:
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
