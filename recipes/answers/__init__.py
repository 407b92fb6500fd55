"""Finds the answer in a reply, and compares two answers. Rewards, `evaluate` and `predict` all follow these rules.

thoughts.py      splits a reply into its thought and the rest
final_answer.py  finds the number or formula that the rest ends on
numerals.py      parses a number, however it is spelt
json_text.py     parses JSON strictly
comparing.py     decides whether two answers are the same
coverage.py      counts the right answers among those that a model was surest of
"""
