"""A run records its command, its commit and its labels, and stays the same run whatever those are."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from recipes import UserError
from recipes.config.compose import compose
from recipes.run_folder import provenance
from recipes.run_folder.folder import read_record
from recipes.run_folder.git_state import GitState, read_git_state
from recipes.run_folder.resume import finished_already, with_resumed_settings
from recipes.system.secrets import hide_in_tree, hide_in_typed_text
from tests.support.commands import command
from tests.support.runs import copy_as_unfinished, copy_of, reference, train_here
from tests.support.tiny import EXAMPLES, make_model, write_rows

pytestmark = pytest.mark.quick
HUB_TOKEN = "hf_" + "swordfish" * 4
LABELS = ["tags=[first,v2]", "notes=a <b>first</b> try, at last"]


def git(*arguments):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()


def commit_all():
    git("add", "--all")
    git("commit", "--allow-empty", "--message=work")
    return git("rev-parse", "HEAD")


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def recorded(folder):
    return read_record(Path(folder)).run


def contents(folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    return {str(file.relative_to(folder)): (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


@pytest.fixture
def commit():
    """The working folder is a repository, and this is its only commit."""
    git("init")
    git("remote", "add", "origin", "https://me:swordfish@git.example/private.git")
    write("conf/experiment/mine.yaml", "# @package _global_\ntags: [from_file]\n")
    write("README.md", "A project.")
    return commit_all()


@pytest.fixture
def settings(small_run):
    return [*small_run["sft"], "train.save_steps=2", "keep_optimizer=true"]


@pytest.fixture
def finished(settings):
    return copy_of(reference("sft", *settings, *LABELS), "run").folder


def test_a_run_records_its_command_commit_and_labels_and_its_page_shows_them(commit, settings):
    typed = [*settings, "experiment=mine", *LABELS, "output_dir=runs/a b"]
    command("sft", *typed)

    run = recorded("runs/a b")
    assert shlex.split(run.command)[1:] == ["-m", "recipes.sft", *typed]
    assert (run.commit, run.uncommitted_changes, run.experiment) == (commit, False, "mine")
    assert (run.tags, run.notes, run.continued_by) == (["first", "v2"], "a <b>first</b> try, at last", [])
    assert "git.example" not in Path("runs/a b/config.yaml").read_text()

    page = Path("runs/a b/report.html").read_text()
    for shown in (f"{commit}, with no changes", ">v2<", ">mine<", "a &lt;b&gt;first&lt;/b&gt; try", "-m recipes.sft"):
        assert shown in page


def test_none_of_it_changes_which_run_it_is_or_reaches_the_model(commit, settings, monkeypatch):
    labelled = train_here(
        "sft", *settings, "experiment=mine", "tags=[marker_tag]", "notes=marker_note", "objective=loss"
    )
    command("export", f"run={labelled.folder}", "to=merged")
    for file in (*(labelled.folder / "model").iterdir(), *Path("merged").iterdir()):
        for private in ("marker_", commit, "experiment=", "keep_optimizer"):
            assert private.encode() not in file.read_bytes(), file
    assert read_git_state() == GitState(commit, False)  # though the run and its export are untracked

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    git("init")
    bare = train_here("sft", *settings)
    assert recorded(bare.folder).commit is None
    assert bare.folder.name == labelled.folder.name
    assert recorded(bare.folder).fingerprint == recorded(labelled.folder).fingerprint


@pytest.mark.parametrize(
    ("files", "is_change"),
    [
        (["README.md"], True),
        (["conf/model/new.yaml"], True),
        (["plugins/my plugin é.py"], True),
        (["config.yaml", "logs/a.log"], True),
        (["runs/a/config.yaml", "runs/a/.lock", "runs/a/model/chat_template.jinja"], False),
        (
            ["sweeps/a/multirun.yaml", "outputs/1/.hydra/config.yaml", "wandb/1/config.yaml", "mlruns/0/meta.yaml"],
            False,
        ),
        (["slurm-1.out", "predictions.csv", "__pycache__/a.pyc", "env/pyvenv.cfg", "env/lib/a.py"], False),
    ],
)
def test_code_and_config_count_as_changes_and_output_does_not(commit, files, is_change, monkeypatch):
    for name in files:
        write(name, "new")
    assert read_git_state() == GitState(commit, is_change)
    monkeypatch.chdir("conf/experiment")
    assert read_git_state() == GitState(commit, is_change)


def test_ignored_files_and_committed_runs_are_no_change(commit):
    write(".gitignore", "local.yaml")
    write("runs/a/config.yaml")
    write("runs/a/summary.json")
    later = commit_all()
    write("local.yaml")
    write("runs/a/config.yaml", "relabelled")
    assert read_git_state() == GitState(later, False)


def test_without_a_repository_a_commit_or_git_nothing_is_known(monkeypatch, capfd):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    assert read_git_state() == GitState()
    git("init")
    assert read_git_state() == GitState()
    commit_all()
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert read_git_state() == GitState()
    assert capfd.readouterr() == ("", "")


def test_a_git_that_hangs_is_given_up_and_the_commit_is_kept(commit, monkeypatch):
    write("bin/git", f'#!/bin/sh\n[ "$2" = status ] && exec sleep 600\nexec {shutil.which("git")} "$@"\n')
    Path("bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    assert read_git_state() == GitState(commit, None)


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("+plugins.x.api_key=sword, fish", "+plugins.x.api_key=<hidden>"),
        ("hydra.job.env_set.AWS_SECRET_ACCESS_KEY=fish", "hydra.job.env_set.AWS_SECRET_ACCESS_KEY=<hidden>"),
        ("+x={a:1,password:sword fish,b:{token: 'a,}b'}}", "+x={a:1,password:<hidden>,b:{token: <hidden>}}"),
        ("+x=[{X-Api-Key:12345}]", "+x=[{X-Api-Key:<hidden>}]"),
        ('x={"api_key": "fish", "a": 1}', 'x={"api_key": <hidden>, "a": 1}'),
        ("+x.url=https://me:sw@rd@host:80/a@b", "+x.url=https://me:<hidden>@host:80/a@b"),
        ("+x.url=https://host/a?token=fish&b=1", "+x.url=https://host/a?token=<hidden>&b=1"),
        ("+x.token=${oc.env:KEY,fish}", "+x.token=<hidden>"),
        (f"notes=with {HUB_TOKEN} and api_key=fish too", "notes=with <hidden> and api_key=<hidden> too"),
        ("sent Authorization: Bearer fish today", "sent Authorization: Bearer <hidden> today"),
        ("+vars.key=a known one", "+vars.key=<hidden>"),
    ],
)
def test_a_secret_in_typed_text_is_hidden(typed, shown):
    assert hide_in_typed_text(typed, ["a known one"]) == shown


@pytest.mark.parametrize(
    "typed",
    [
        "+plugins.x.api_key=${oc.env:KEY}",
        "+x={api_key:${oc.env:KEY},eos_token:end}",
        "train.hub_token=null",
        "notes=loss per token: 0.31, see https://host:8080/a@b",
        "dataset.prompt=Reset the password: {text}",
    ],
)
def test_what_is_no_secret_stays_as_typed(typed):
    assert hide_in_typed_text(typed) == typed


def test_only_a_value_that_is_a_url_with_a_secret_is_hidden_among_settings():
    kept = {"url": "https://host/a?b=1", "system_prompt": "Write URLs as postgres://user:pass@host."}
    assert hide_in_tree(kept | {"db": "postgres://user:pass@host"}) == kept | {"db": "<hidden>"}


def test_no_secret_of_the_command_or_the_notes_is_written_or_shown(settings):
    write("signs_in.py", "from recipes import Plugin\nclass Tracker(Plugin):\n    def __init__(self, **_): pass\n")
    write("conf/experiment/mine.yaml", f"# @package _global_\nnotes: ${{plugins.t.api_key}} and {HUB_TOKEN}\n")
    tracker = ["+plugins.t={_target_:signs_in.Tracker,login:{password:swordfish}}", "+plugins.t.api_key=swordfish-1"]
    printed = command(
        "sft", *settings, *tracker, "+plugins.t.url=https://me:swordfish@host", "experiment=mine", "output_dir=run"
    )
    assert recorded("run").notes == "<hidden> and <hidden>"
    assert "'+plugins.t.url=https://me:<hidden>@host'" in recorded("run").command
    assert [name for name, (content, _) in contents("run").items() if b"swordfish" in content] == []
    assert "swordfish" not in str((printed, command("runs", "folder=.", "json=true")))

    with pytest.raises(UserError, match=r"Give .*plugins\.t\.url again"):
        train_here("sft", "resume=run", "allow_code=true")


def test_a_continued_run_keeps_how_it_began_and_adds_what_differs(commit, settings):
    typed = [*settings, *LABELS, "output_dir=runs/run"]
    train_here("sft", *typed)
    first = recorded("runs/run")

    def continued(*arguments):
        copy_as_unfinished(Path("runs/run").rename("runs/whole"), "runs/run", without="checkpoint-3")
        shutil.rmtree("runs/whole")
        train_here("sft", *arguments)
        return recorded("runs/run")

    assert continued(*typed) == first

    write("plugin.py")
    run = continued("resume=runs/run")
    assert (run.command, run.commit, run.uncommitted_changes) == (first.command, commit, False)
    assert (run.tags, run.notes) == (first.tags, first.notes)
    assert [(later.commit, later.uncommitted_changes) for later in run.continued_by] == [(commit, True)]
    assert run.continued_by[0].command.endswith("resume=runs/run")
    assert f"{commit}, with uncommitted changes" in Path("runs/run/report.html").read_text()
    assert continued("resume=runs/run") == run

    run = continued("resume=runs/run", "tags=[later]")
    assert (run.tags, run.notes, len(run.continued_by)) == (["later"], first.notes, 2)


def test_a_job_that_is_continued_on_its_own_keeps_its_swept_settings(finished):
    copy_as_unfinished(finished, "job", without="checkpoint-3")
    config = Path("job/config.yaml")
    config.write_text(config.read_text().replace("run:\n", "run:\n  swept: {train.seed: '42'}\n", 1))
    assert recorded(train_here("sft", "resume=job").folder).swept == {"train.seed": "42"}


def test_new_labels_need_no_data_or_model_and_change_only_the_record_and_the_page():
    model = make_model(Path("tiny"))
    rows = write_rows(Path("rows.jsonl"), EXAMPLES)
    train_here("sft", f"model.name={model}", f"dataset.path={rows}", "train.max_steps=1", *LABELS, "output_dir=run")
    shutil.rmtree(model)
    rows.unlink()
    Path("run/config.yaml").chmod(0o600)
    before, record = contents("run"), read_record(Path("run"))

    assert "Its tags are now: best, 7" in command("sft", "resume=run", "tags=[best,7,best]")[0]
    after = contents("run")
    assert {name for name in before | after if before.get(name) != after.get(name)} == {"config.yaml", "report.html"}
    assert read_record(Path("run")).stored == record.with_run_fields(tags=["best", "7"]).stored
    assert Path("run/config.yaml").stat().st_mode & 0o777 == 0o600
    assert ">best<" in Path("run/report.html").read_text()

    assert "Its notes are removed" in command("sft", "resume=run", "notes=null")[0]
    assert (recorded("run").tags, recorded("run").notes) == (["best", "7"], None)


def test_the_same_command_touches_a_finished_run_only_for_other_labels(finished, settings):
    before = contents(finished)
    for arguments in ([*settings, *LABELS], settings, ["resume=run", "objective=token_accuracy"]):
        train_here("sft", *arguments, "output_dir=run")
    assert contents(finished) == before

    train_here("sft", *settings, "tags=[]", "notes=better", "output_dir=run")
    assert (recorded("run").tags, recorded("run").notes) == ([], "better")


def test_labels_that_cannot_be_written_are_an_error(finished, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(provenance, "write_whole", refuse)
    with pytest.raises(UserError, match=r"keeps its old tags.*Read-only"):
        train_here("sft", "resume=run", "tags=[best]")


def test_the_users_own_keys_and_default_labels_leave_a_resumed_run_alone(finished):
    config = compose("sft", ["resume=run"], resumed=with_resumed_settings)
    config = config.with_values({"given": config.given | {"paths.data", "logger"}, "tags": ["default"]})
    assert finished_already(config).status == "finished"
    assert provenance.relabel(finished, config) == {}
    assert finished_already(config.with_values({"given": config.given | {"train.seed"}})) is None


@pytest.mark.parametrize("repeat", [["run/config.yaml"], ["resume=run", "fresh=true"]])
def test_a_repeat_is_a_run_of_its_own(commit, finished, repeat):
    command("sft", *repeat, "output_dir=again")
    again = recorded("again")
    assert again.command.endswith(shlex.join([*repeat, "output_dir=again"]))
    assert (again.commit, again.tags, again.notes, again.continued_by) == (commit, [], None, [])
    assert recorded("run").tags == ["first", "v2"]
