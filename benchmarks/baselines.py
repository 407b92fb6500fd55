"""The simple baselines beside plain scikit-learn scripts, and their cost at ten times the rows.

    python benchmarks/baselines.py DATA_FOLDER

The folder has Banking77's files, and the 12 classes that were drawn from them. No language model is loaded.
"""

import csv
import ctypes
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from recipes.config.compose import compose
from recipes.data.prepare import prepare_data
from recipes.data.row_kinds import COMPLETIONS
from recipes.evaluate.baselines.examples import training_examples
from recipes.evaluate.baselines.simple import commonest_answer, tfidf_answers
from recipes.evaluate.questions import questions_of
from recipes.run_folder.earlier_run import find_start

MOST_GROWTH = 15  # in time and in memory, for ten times the rows


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def prepared(train, test):
    overrides = [f"dataset.path={train}", f"dataset.eval_path={test}", "dataset.eval_overlap=keep"]
    config = compose("sft", overrides)
    return prepare_data(config, find_start(config).resolve(), {}, COMPLETIONS)


def our_accuracies(data):
    """Of the commonest answer and of TF-IDF, from tokenized chats as `evaluate` has them."""
    stops = [data.stop_token_id]
    examples = training_examples(data, COMPLETIONS, stops).rows
    questions = [of_row[-1] for of_row in questions_of(data.held_out.to_list(), data.tokenizer, stops)]
    references = [question.reference.text for question in questions]
    answers = tfidf_answers(examples, [question.prompt for question in questions], data.tokenizer)
    commonest = references.count(commonest_answer(examples))
    return commonest / len(references), sum(map(str.__eq__, answers, references)) / len(references)


def agrees_with_plain_scripts(folder):
    train, test = folder / "banking12_train.csv", folder / "banking12_test.csv"
    texts, labels = zip(*read(train), strict=True)
    asked, references = zip(*read(test), strict=True)

    def score(features, model):
        return make_pipeline(features, model).fit(texts, labels).score(asked, references)

    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    plain_commonest = references.count(Counter(labels).most_common(1)[0][0]) / len(references)
    plain_tfidf = score(features, LinearSVC())
    commonest, tfidf = our_accuracies(prepared(train, test))
    print(f"commonest: ours {commonest:.2%}, plain {plain_commonest:.2%}")
    print(f"TF-IDF: ours {tfidf:.2%}, plain {plain_tfidf:.2%}")
    print(f"logistic regression, C=10, on the same features: {score(features, LogisticRegression(C=10)):.2%}")
    print(f"logistic regression, all as it comes: {score(TfidfVectorizer(), LogisticRegression()):.2%}")
    return (commonest, tfidf) == (plain_commonest, plain_tfidf)


def cost(train, test):
    """The CPU seconds and the added peak MiB of both baselines, in a process of their own."""
    data = prepared(train, test)
    ctypes.CDLL(None).malloc_trim(0)  # or a small task fits unseen into memory that was freed before it
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = psutil.Process().memory_info().rss
    began = time.process_time()
    _, accuracy = our_accuracies(data)
    seconds = time.process_time() - began
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, int(status["VmHWM"].split()[0]) / 2**10 - before / 2**20, accuracy


def grows_linearly(folder):
    rows = read(folder / "banking77_train.csv")
    asked = read(folder / "banking77_test.csv")
    random.Random(0).shuffle(rows)
    random.Random(0).shuffle(asked)
    costs = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (1_000, 10_000):
            train, test = Path(scratch, f"train{count}.csv"), Path(scratch, f"test{count}.csv")
            for path, of_file in ((train, rows[:count]), (test, asked[: count // 4])):
                with path.open("w", newline="", encoding="utf-8") as file:
                    csv.writer(file).writerows([("text", "label"), *of_file])
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, mib, accuracy = pool.apply(cost, (train, test))
            print(f"{count:,} rows: {seconds:.2f} CPU seconds, {mib:.0f} MiB, {accuracy:.1%} right")
            costs.append((seconds, mib))
    return all(large <= MOST_GROWTH * small for small, large in zip(*costs, strict=True))


if __name__ == "__main__":
    data_folder = Path(sys.argv[1])
    sys.exit(not all([agrees_with_plain_scripts(data_folder), grows_linearly(data_folder)]))
