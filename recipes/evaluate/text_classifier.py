"""The simple classifier that a tuned model is set beside: TF-IDF of words and characters, and a linear SVM."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sklearn.pipeline import FeatureUnion
    from sklearn.svm import LinearSVC

_MOST_FEATURES = 100_000  # of each kind. The linear model has a weight for each feature and label


def tfidf_features() -> FeatureUnion:
    """Return an unfitted vectorizer of words, pairs of words, and runs of 2 to 5 characters.

    The characters serve for misspelt words, and for languages that are written without spaces.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, max_features=_MOST_FEATURES)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=_MOST_FEATURES)
    return make_union(words, characters)


def linear_model() -> LinearSVC:
    """Return an unfitted linear SVM. It is as accurate here as logistic regression, in a fraction of the time."""
    from sklearn.svm import LinearSVC

    return LinearSVC(dual=True, random_state=0)
