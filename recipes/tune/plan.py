"""Checks a search and prepares its rows, once and before any weights are downloaded."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from recipes.core.errors import UserError
from recipes.core.run import Run
from recipes.pipeline.checks import check
from recipes.pipeline.preparation import prepare
from recipes.pipeline.stages import preparing_quietly
from recipes.run_folder.identity import digest_of
from recipes.run_folder.objective import Objective, parse_objective
from recipes.tune.devices import DevicePool
from recipes.tune.halving import Budget
from recipes.tune.request import Request
from recipes.tune.rows import prepare_for_trials
from recipes.tune.space import Space, choose_variant_key, make_space, searched_keys
from recipes.tune.template import TrialTemplate


@dataclass(frozen=True)
class SearchPlan:
    """All that is decided before the first trial."""

    objective: Objective
    budget: Budget
    space: Space
    default: Run  # the ordinary run of the default settings. Its held-out rows are the test rows
    template: TrialTemplate
    pool: DevicePool
    fingerprint: str  # of the rows, and of all settings but the searched ones


def plan_search(request: Request, budget: Budget, vary: str, validation_rows: int | None) -> SearchPlan:
    """Return the plan of a search, or raise `UserError` if the search cannot work."""
    recipe = request.recipe
    objective = parse_objective(request.config.objective, recipe.ranked_by)
    if not objective.is_held_out:
        raise UserError(
            f"objective={objective.name} is not measured on held-out rows, so it would favour a run that learns "
            "nothing. Leave it out, or compare such figures with a sweep."
        )
    asked, _ = check(recipe, request.config, instances=(), launcher=None, has_table=False)
    variant_key = choose_variant_key(vary, asked, objective)

    # `fresh` keeps the preparation from looking for an earlier run to continue.
    config = request.run_config(without=searched_keys(variant_key), settings={})
    config = config.with_values({"fresh": True, "output_dir": request.config.output_dir})
    start, planner = check(recipe, config, instances=(), launcher=None, has_table=False)
    with preparing_quietly(shown=True):
        default, default_record = prepare(start, planner, table=None, job=None)
        space = make_space(asked.config, request.given, default, variant_key)
        run, record = prepare_for_trials(start, planner, default, validation_rows)
        template = TrialTemplate(replace(run, plan=default.plan), record, planner)
        fits_on = functools.partial(template.fits_on, space.values(space.start))
        pool = DevicePool.of(default.config, default.plan, fits_on)

    fingerprint = digest_of([default_record.run.fingerprint, run.data.digest])
    return SearchPlan(objective, budget, space, default, template, pool, fingerprint)
