"""Finds the answer in a reply, and compares two answers. Rewards, `evaluate` and `predict` all go by these rules.

thoughts.py      parts a reply into its thought and the rest
final_answer.py  finds the number or formula that the rest ends on
numerals.py      reads a number, however it is spelt
comparing.py     says whether two answers are the same
"""
