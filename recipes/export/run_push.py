"""`train.push_to_hub`: a finished run's model/ goes to the Hugging Face hub, and nothing else of its folder."""

from __future__ import annotations

from contextlib import suppress

from recipes.core.errors import UserError, first_line
from recipes.core.run import Run
from recipes.export.push import holds_a_model, push
from recipes.run_folder.folder import MODEL
from recipes.terminal.console import say


def make_repository(run: Run) -> str | None:
    """Create the run's repository before training, so that a missing token is reported at once. Return its id.

    By default the repository is private and has the name of the run's folder. Return None if the run pushes nothing.
    """
    settings = run.config.trainer_settings
    if not settings.get("push_to_hub"):
        return None
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    name = settings.get("hub_model_id") or run.folder.resolve().name
    api = HfApi()
    try:
        with suppress(HfHubHTTPError):  # the repository exists; any other cause makes the next call fail too
            return api.create_repo(name, private=_is_private(run)).repo_id
        repo = api.create_repo(name, private=_is_private(run), exist_ok=True).repo_id
        existing = api.model_info(repo)
    except Exception as error:
        fix = "Check the network, `hf auth login` and train.hub_model_id=OWNER/NAME."
        raise UserError(f"cannot push to {name}: {first_line(error)}\n{fix}") from error

    if not existing.private and _is_private(run):
        raise UserError(
            f"{repo} exists and is public. Name another with train.hub_model_id=, "
            "or add train.hub_private_repo=false to publish the model."
        )
    if holds_a_model(existing) and not settings.get("hub_model_id"):  # another project may have a folder of this name
        raise UserError(f"{repo} holds a model already. Name it or another with train.hub_model_id=.")
    return repo


def push_model(run: Run, repo: str) -> None:
    """Upload the run's model/ folder to `repo`, and print its address."""
    revision = run.config.trainer_settings.get("hub_revision")
    address = push(run.folder / MODEL, repo, private=_is_private(run), revision=revision)
    say(f"The model is uploaded to {address}")


def _is_private(run: Run) -> bool:
    """Return whether the repository is to be private, which it is unless train.hub_private_repo=false."""
    return run.config.trainer_settings.get("hub_private_repo") is not False
