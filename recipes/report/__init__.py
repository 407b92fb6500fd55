"""report.html: one page for a run or a sweep, made from its folder alone."""
