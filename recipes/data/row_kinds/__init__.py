"""The kinds of row that a recipe can take. Each owns its normalising, tokenizing, counting and preview."""

from recipes.data.row_kinds.completions import COMPLETIONS
from recipes.data.row_kinds.labelled import LABELLED
from recipes.data.row_kinds.pairs import PAIRS
from recipes.data.row_kinds.prompts import COMPLETIONS_OR_PROMPTS, PROMPTS

__all__ = ["COMPLETIONS", "COMPLETIONS_OR_PROMPTS", "LABELLED", "PAIRS", "PROMPTS"]
