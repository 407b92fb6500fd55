"""`tune`: a search for better settings within a budget.

request.py    what the command asks for, and the configs of its ordinary runs
plan.py       checks the search, and prepares its rows once
space.py      which settings are searched, and from where
rows.py       the validation rows that rank the trials, apart from the test rows
halving.py    which trial comes next: successive halving
template.py   makes each trial's run from the prepared one
devices.py    which GPUs each trial gets
trials.py     trains the trials, several at once, and skips those that are done
folder.py     the search's folder and its tune.json
final.py      the ordinary runs at the end, compared on the test rows
display.py    the lines before and after
"""
