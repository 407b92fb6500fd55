"""Each `hydra.*` setting takes effect, or the command says why it cannot."""

import itertools
import json
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import recipes
from recipes.cli.arguments import jobs_of_sweep, open_command
from recipes.config.recipes import find_recipe
from tests.support import forked
from tests.support.commands import answer, command, refusal
from tests.support.hydra_project import PROJECT, write_config, write_global_config
from tests.support.runs import Result, compose_run, free_port, python

pytestmark = pytest.mark.usefixtures("hydra_project")


@pytest.fixture
def tickets(tiny_model):
    return [*PROJECT, "experiment=tickets", "train=quick", f"model.name={tiny_model}", "dataset.eval_rows=5"]


def sft(*arguments, code=0):
    return forked.python("-m", "recipes.sft", *arguments, code=code)


def record(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def two_ranks():
    flags = ["--multi_gpu", "--num_processes=2", "--num_machines=1", "--main_process_ip=127.0.0.1"]
    return ["-m", "accelerate.commands.launch", *flags, f"--main_process_port={free_port()}", "-m", "recipes.sft"]


@pytest.mark.processes
def test_hydras_folder_is_the_runs_and_keeps_hydras_files(tickets):
    sft(*tickets, "hydra/job_logging=default", "hydra.output_subdir=.hydra", "logger=tensorboard")

    (folder,) = Path("logs/support/runs").iterdir()
    assert Result(folder).summary["status"] == "finished"
    assert (folder / "sft.log").is_file()
    assert "experiment=tickets" in (folder / ".hydra/overrides.yaml").read_text()
    assert list(folder.rglob("events.out.tfevents*"))
    assert (record(folder)["run"]["experiment"], record(folder)["run"]["tags"]) == ("tickets", ["tickets"])
    assert not Path("runs").exists()

    # Neither a folder on the command line nor a resumed run leaves one of Hydra's beside it.
    sft(*tickets, "output_dir=named")
    assert "has finished already" in sft(*PROJECT, f"resume={folder}", "allow_code=true").stdout
    assert list(Path("logs/support/runs").iterdir()) == [folder]

    sft(*PROJECT, "resume=named", "fresh=true", "seed=5", "hydra.run.dir=repeat")
    assert record("repeat")["train"] == record("named")["train"] | {"seed": 5}


def test_a_mistake_leaves_no_folder(tickets):
    assert "missing.csv" in refusal("sft", *tickets, "dataset.path=missing.csv")
    assert not Path("logs").exists()


@pytest.mark.processes
def test_hydras_log_of_a_mistake_stays_and_leaves_the_folder_free(tickets):
    arguments = [*tickets, "hydra.run.dir=run", "hydra/job_logging=default"]
    sft(*arguments, "adapter.target_modules=[nothing]", code=2)
    assert [path.name for path in Path("run").iterdir()] == ["sft.log"]
    sft(*arguments)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["output_dir=a", "hydra.run.dir=b"], "both name the run's folder"),
        (["-m", "output_dir=a", "hydra.sweep.dir=b"], "both name the sweep's folder"),
        (["-m", "adapter.r=4,8", "hydra.sweep.dir=r${adapter.r}"], "cannot depend on adapter.r"),
        (["hydra.run.dir=conf/project.yaml"], "cannot write to conf/project.yaml"),
        (["hydra.job.chdir=true"], "Set it to false"),
        (["hydra/launcher=submitit_local"], "used only by a sweep. Add -m"),
        (["hydra.sweep.dir=a"], "used only by a sweep. Add -m"),
        (["-m", "hydra.launcher.partition=a"], "come with hydra/launcher=NAME"),
        (["hydra.output_subdir=.hydra", "+plugins.a.api_key=abcdefgh"], "${oc.env:NAME}"),
        (["-m", "mine=abcdefgh", "+plugins.a.api_key=${mine}"], "mine holds a secret"),
        (["hydra.verbose=3"], "expected true, false"),
        (["-m", "adapter=glob(x*)"], "matches no preset"),
        (["-m", "notes=my api_key=abcdefgh"], "notes holds a secret"),
        (["-m", "objective=los"], "Did you mean loss?"),
        (["-m", "objective=loss,drift"], "one value for the whole sweep"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(arguments, fix):
    assert fix in refusal("sft", *arguments)
    assert sorted(path.name for path in Path().iterdir()) == ["conf", "data"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "arguments", "warning"),
    [
        ("hydra: {sweep: {dir: a}}", ["experiment=mine"], "hydra.sweep.dir is not used"),
        ("hydra: {sweeper: {params: {adapter.r: '4,8'}}}", ["experiment=mine"], "hydra.sweeper is not used"),
        ("defaults: [override /hydra/launcher: submitit_local]", ["experiment=mine"], "not through submitit_local"),
        ("optimized_metric: drift", ["-m", "experiment=mine"], "Name the figure as `objective:`"),
        ("hydra: {run: {dir: a}}", ["-m", "experiment=mine"], "hydra.run.dir is not used"),
        ("hydra: {sweep: {dir: a}}", ["-m", "experiment=mine,gpt_neo_text"], "in experiment/mine.yaml is not used"),
    ],
)
def test_a_setting_that_this_command_does_not_use_gets_a_warning(text, arguments, warning):
    write_global_config("experiment/mine", text)
    output, _ = command("sft", *arguments, "train.batch_size=0", code=2)
    assert warning in output


@pytest.mark.processes
def test_a_file_can_make_a_sweep_and_name_its_folders(tickets):
    write_global_config(
        "hparams_search/grid",
        """
        hydra:
          mode: MULTIRUN
          sweep: {dir: '${paths.logs}/grid', subdir: '${hydra.job.override_dirname}'}
          job: {config: {override_dirname: {exclude_keys: [experiment, hparams_search, model.name, train]}}}
          sweeper: {params: {adapter.r: '2,4'}}
        """,
    )

    done = sft(*tickets, "hparams_search=grid")

    assert "2 of 2 jobs finished" in done.stdout
    assert Path("logs/grid/report.html").is_file()
    for rank in (2, 4):
        assert record(f"logs/grid/adapter.r={rank},dataset.eval_rows=5")["run"]["swept"] == {"adapter.r": str(rank)}


@pytest.mark.processes
def test_labels_and_the_objective_do_not_make_another_sweep(small_run):
    sweep = ["-m", *small_run["sft"], "train.seed=1"]
    sft(*sweep)
    again = sft(*sweep, "tags=[second]", "notes=again", "objective=token_accuracy")

    assert "has finished already" in again.stdout
    (folder,) = Path("runs").iterdir()
    assert json.loads((folder / "sweep.json").read_text())["objective"] == "max:token_accuracy"


@pytest.mark.slow
@pytest.mark.processes
def test_the_project_trains_and_sweeps_under_accelerate_launch(tickets):
    microseconds = "${now:%H-%M-%S-%f}"  # on which no two clocks agree
    forked.python(*two_ranks(), *tickets, f"hydra.run.dir=one/{microseconds}", f"train.run_name={microseconds}")
    (folder,) = Path("one").iterdir()
    assert (Result(folder).summary["world_size"], record(folder)["train"]["run_name"]) == (2, folder.name)

    done = forked.python(*two_ranks(), *tickets, "-m", "seed=1,2")
    assert done.stdout.count("2 of 2 jobs finished") == 1
    (sweep,) = Path("logs/support/sweeps").iterdir()
    assert [Result(sweep / job).summary["world_size"] for job in "01"] == [2, 2]
    assert Result(sweep / "0").losses == pytest.approx(Result(folder).losses, abs=1e-6)


@pytest.mark.slow
@pytest.mark.processes
def test_submitit_runs_the_projects_jobs_beside_a_package_named_as_ours(tickets):
    Path("recipes").mkdir()
    Path("recipes/__init__.py").touch()

    done = python("-m", "tunewright", "sft", *tickets, "-m", "hydra/launcher=submitit_local", "seed=3")

    assert "1 of 1 jobs finished" in done.stdout
    (sweep,) = Path("logs/support/sweeps").iterdir()
    assert record(sweep / "0")["train"]["seed"] == 3


@pytest.mark.quick
def test_a_sweep_is_refused_under_a_launcher_on_two_nodes(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    assert "Start it without a launcher" in refusal("sft", "-m", "train.seed=1,2")


@pytest.mark.quick
def test_a_sweep_of_plans_is_one_table():
    arguments = [*PROJECT, "-m", "model=qwen3_8b", "hardware=t4,a100_80gb,abacus", "quantization=none,nf4"]

    output, _ = command("plan", *arguments, code=1)

    rows = [line.split() for line in output.splitlines()]
    assert rows[0] == ["hardware", "quantization", "layout", "GiB", "of", "fits"]
    assert [row[-1] for row in rows[1:7]] == ["no", "yes", "yes", "yes", "error", "error"]
    assert "hardware=abacus quantization=none and 1 more: hardware=abacus is not a known GPU" in output
    single = answer("plan", "model=qwen3_8b", "hardware=t4", "quantization=nf4")
    swept = answer("plan", *arguments, code=1)["jobs"][1]
    assert swept == {"settings": {"hardware": "t4", "quantization": "nf4"}, "error": None, **single}


@pytest.mark.quick
def test_a_plan_of_a_search_takes_the_ends_of_each_interval(tickets):
    jobs = answer("plan", *tickets, "hparams_search=rate")["jobs"]
    assert [list(job["settings"].values()) for job in jobs] == [
        [rate, rank] for rate in ("5e-05", "0.002") for rank in ("8", "16")
    ]
    assert "over 1,000 jobs" in refusal("plan", "-m", "train.seed=range(1000000000)")


@pytest.mark.quick
def test_a_sweep_takes_globs_and_parameters_that_no_file_has():
    write_global_config(
        "hparams_search/mine", "hydra: {sweeper: {params: {train.adam_beta2: '0.9,0.99', train: quick}}}"
    )
    arguments = ["-m", "hparams_search=mine", "adapter=glob(*ora)", "+hydra.sweeper.params.precision='bf16,fp32'"]

    with open_command(find_recipe("sft"), arguments) as (sweep, reader):
        configs = [job.config() for job in jobs_of_sweep(sweep, reader)]

    swept = {(config.trainer_settings["adam_beta2"], config.precision, config.adapter.name) for config in configs}
    assert swept == set(itertools.product((0.9, 0.99), ("bf16", "fp32"), ("dora", "lora")))
    assert {config.train.max_steps for config in configs} == {4}


@pytest.mark.quick
def test_a_run_file_may_name_a_preset_in_another_folder():
    write_config("model/mine", "name: my/model", folder="other")
    Path("run.yaml").write_text("model: mine")
    assert compose_run(find_recipe("sft"), ["-cd", "other", "run.yaml"]).model.name == "my/model"


@pytest.mark.quick
def test_preview_takes_a_primary_config_and_a_sweep(tickets):
    assert answer("preview", *tickets)["rows_read"] == 16
    jobs = answer("preview", *tickets, "-m", "dataset.max_rows=12,14")["jobs"]
    assert [job["rows_read"] for job in jobs] == [12, 14]


@pytest.mark.processes
def test_train_takes_a_dict_config_and_evaluate_a_preset_with_variables(tiny_model):
    config = OmegaConf.create(
        {
            "paths": {"data": "data"},
            "model": {"name": str(tiny_model)},
            "dataset": {"path": "${paths.data}/tickets.jsonl", "eval_rows": 5},
            "train": {"max_steps": 2},
            "output_dir": "run",
            "tags": ["python"],
        }
    )
    assert recipes.train("sft", config)["steps"] == 2
    assert record("run")["run"]["tags"] == ["python"]

    write_config("dataset/mine", "path: ${paths.data}/tickets.jsonl", folder="other")
    arguments = ["run=run", "-cd", "other", "dataset=mine", "+paths=default", "generate=0"]
    assert "tickets.jsonl" in answer("evaluate", *arguments)["data"]
    assert "not an option here" in refusal("evaluate", "run=run", "+train.seed=1")


@pytest.mark.processes
def test_a_users_hydra_application_trains_in_its_own_folder(tiny_model):
    write_config(
        "application",
        f"""
        output_dir: ${{hydra:runtime.output_dir}}
        model: {{name: {tiny_model}}}
        dataset: {{path: data/tickets.jsonl}}
        train: {{max_steps: 1}}
        """,
    )
    Path("application.py").write_text(
        "import hydra, recipes\n"
        "@hydra.main('conf', 'application', '1.3')\n"
        "def main(config):\n"
        "    recipes.train('sft', config)\n"
        "main()\n"
    )

    forked.python("-m", "application", "-m", "train.max_steps=1,2", "hydra.sweep.dir=jobs")

    assert [Result(Path("jobs", job)).summary["steps"] for job in "01"] == [1, 2]
    assert Path("jobs/1/.hydra/config.yaml").is_file()


@pytest.mark.quick
def test_hydras_help_names_our_command():
    output, _ = command("sft", "--hydra-help", "train.seed=1")
    assert 'eval "$(tunewright -sc install=bash)"' in output
