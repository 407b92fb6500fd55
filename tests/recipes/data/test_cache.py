"""Prepared data is cached by all that decides its tokens, and a damaged or stale entry is never used."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from recipes import Plugin, UserError
from recipes.data.cache import cache_root, cached
from tests.support.tiny import EXAMPLES, words, write_rows

pytestmark = pytest.mark.quick
MANY = [{"prompt": f"{n} {words(n, 2)}", "completion": words(n, n % 5)} for n in range(4000)]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def stored_as(data):
    """Return the cache file that holds the training tokens, and when that file was written."""
    file = Path(data.train.cache_files[0]["filename"])
    return file, file.stat().st_mtime_ns


def test_the_cache_goes_by_content_tokenizer_and_settings(prepare):
    file = write_rows(Path("a.jsonl"), EXAMPLES)
    path = "dataset.path=a.jsonl"
    first = prepare(None, path)
    written = file.stat().st_mtime_ns
    before = stored_as(first)
    os.utime(file, (0, 0))
    again = prepare(None, path, "dataset.seed=1", "train.learning_rate=1e-3")
    assert (stored_as(again), again.audit, again.lengths) == (before, first.audit, first.lengths)

    others = ["dataset.max_length=20", "dataset.system_prompt=a", "model.chat_template=plain", "model.add_tokens=[ca]"]
    digests = [prepare(None, path, override).digest for override in others]
    file.write_text(file.read_text().replace("cat", "dog"))
    os.utime(file, ns=(written, written))
    assert len({first.digest, *digests, prepare(None, path).digest}) == 6


def test_a_plugin_that_changes_its_mind_is_not_hidden_by_the_cache(prepare):
    class Suffix(Plugin):
        def transform_row(self, row):
            return row | {"completion": Path("suffix").read_text()}

    write_rows(Path("a.jsonl"), EXAMPLES)
    for suffix in ("cat", "dog"):
        Path("suffix").write_text(suffix)
        data = prepare(None, "dataset.path=a.jsonl", plugins={"suffix": Suffix()})
        assert data.tokenizer.decode(data.train[0]["input_ids"]).endswith(f"{suffix}<|im_end|>")


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 100)], ids=["lost", "cut"])
def test_a_damaged_entry_is_built_again(prepare, damage):
    write_rows(Path("a.jsonl"), EXAMPLES)
    data = prepare(None, "dataset.path=a.jsonl")
    rows = data.train[:]
    damage(stored_as(data)[0])
    assert prepare(None, "dataset.path=a.jsonl").train[:] == rows


@pytest.mark.processes
def test_workers_give_what_one_process_gives(prepare, monkeypatch, tmp_path):
    results = []
    for workers in (1, 3):
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / str(workers))
        monkeypatch.setattr("recipes.data.source_tokenizer._worker_count", lambda workers=workers: workers)
        data = prepare(MANY)
        results.append((data.digest, data.audit, data.warnings, data.in_file_order[:]))
    assert results[0] == results[1]
    assert results[0][1].dropped == {"empty reply": 800}


def test_a_failure_deep_in_a_file_leaves_no_entry(prepare):
    with pytest.raises(UserError, match="row 4001"):
        prepare([*MANY, {"other": 1}])
    assert not [entry for entry in cache_root().iterdir() if entry.is_dir()]


def test_an_entry_that_several_threads_ask_for_is_built_once():
    built = []
    with ThreadPoolExecutor(4) as pool:
        entries = set(pool.map(lambda _: cached("key", built.append), range(4)))
    assert (len(built), len(entries)) == (1, 1)


def test_an_entry_that_is_long_unused_is_evicted():
    old = cached("old", lambda folder: None)
    used = cached("used", lambda folder: None)
    for entry in (old, used):
        os.utime(entry, (0, 0))
    for key in ("used", "new"):
        cached(key, lambda folder: None)
    assert (old.exists(), used.exists()) == (False, True)


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(prepare):
    Path("cache").write_text("a file is in the way")
    assert len(prepare(EXAMPLES).train) == 13
