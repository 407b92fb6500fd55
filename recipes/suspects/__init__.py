"""Finds the rows of a dataset that are probably wrong.

inputs.py     works out which rows the command means
rows.py       reads the rows as a recipe would, and keeps their prompts and replies as text
checks.py     chooses the checks that suit the rows, and ranks what they find
conflicts.py, classifiers.py and overlap.py are the checks; findings.py has what they return
listing.py    writes the list; `recipes.data.correction_list` reads it back for the next run
"""
