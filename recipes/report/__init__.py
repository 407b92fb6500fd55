"""Writes report.html, a single page about a run or a sweep that is made from its folder alone."""
