import atexit
import gc
import os
import random
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.hydra_project import hydra_project  # noqa: E402, F401
from tests.support.tiny import ROWS, WORDS, make_model, write_rows  # noqa: E402
from tests.support.unpaired import unpaired_run  # noqa: E402, F401

pytest_plugins = ["tests.support.skips", "tests.support.tiers"]

# Libraries read these when they are imported.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_DATASETS_CACHE"] = _CACHE = tempfile.mkdtemp(prefix="tunewright-tests-")
os.environ["HF_HUB_CACHE"] = f"{_CACHE}/hub"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each new process would compile the project again
atexit.register(shutil.rmtree, _CACHE, ignore_errors=True)
_VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")


def pytest_ignore_collect(collection_path, config):
    """Under `-m gpu`, import no file that lacks the mark. Some import the extras, which a GPU machine may lack."""
    if config.option.markexpr != "gpu" or collection_path.suffix != ".py":
        return None
    if b"pytest.mark.gpu" not in collection_path.read_bytes():
        return True
    return None


@pytest.fixture(scope="session", autouse=True)
def _imports_are_done():
    import tests.support.preloaded  # noqa: F401


@pytest.fixture(autouse=True)
def _on_the_cpu_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    environment = dict(os.environ)
    gc.collect()
    gc.freeze()  # so that the collections in a run do not go through all that earlier tests have left
    yield
    os.environ.clear()  # a trainer leaves its settings there
    os.environ.update(environment)


@pytest.fixture
def gpus(monkeypatch):
    """Shows this machine's GPUs to the processes that the test starts."""
    from recipes.planning.machine import inspect_machine

    monkeypatch.delenv("TRITON_INTERPRET")
    if _VISIBLE_GPUS is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", _VISIBLE_GPUS)
    return inspect_machine().gpus or pytest.skip("no GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def noise(tiny_model, tmp_path_factory):
    """Overrides that train on replies of which only the opening can be learnt, so that a long run overfits."""
    draw = random.Random(0)
    rows = [{"prompt": f"#{n}", "completion": "sun sun " + " ".join(draw.choices(WORDS, k=6))} for n in range(24)]
    file = write_rows(tmp_path_factory.mktemp("noise") / "rows.jsonl", rows)
    return [f"model.name={tiny_model}", f"dataset.path={file}", "dataset.eval_rows=12", "train.batch_size=6"]


@pytest.fixture(scope="session")
def small_run(tiny_model, tmp_path_factory):
    """For each recipe, overrides that train on 11 rows in steps of 4, 4 and 3, and hold out 5 more."""
    folder = tmp_path_factory.mktemp("rows")
    return {
        recipe: [
            f"model.name={tiny_model}",
            f"dataset.path={write_rows(folder / f'{recipe}.jsonl', rows[:11])}",
            f"dataset.eval_path={write_rows(folder / f'{recipe}-held-out.jsonl', rows[11:])}",
            "train.num_train_epochs=1",
            "train.batch_size=4",
        ]
        for recipe, rows in ROWS.items()
    }
