"""The kinds of row that a recipe can take. Each owns its normalising, tokenizing, counting and preview."""

from recipes.data.row_kinds.completions import COMPLETIONS
from recipes.data.row_kinds.pairs import PAIRS

__all__ = ["COMPLETIONS", "PAIRS"]
