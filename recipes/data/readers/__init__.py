"""Reads rows from files of any ordinary kind, from folders, from the hub, or from a table in memory.

selection.py   turns the `dataset.*` settings into a list of sources
source.py      yields the rows of one source, each with its origin
locate.py      finds the files that a path names; hub.py downloads those of a hub dataset
splits.py      recognises the names of splits, such as `validation`
containers.py  detects a file's kind and picks its reader
data_file.py   decompresses and decodes a file for the readers

The other modules each read one kind of data. CSV files and workbooks share `tables.py`.

Rows are read one by one, not through `datasets`, which infers one type for a column: it would turn `007` into 7, and
refuse rows whose keys differ. Only token ids go into Arrow.
"""
