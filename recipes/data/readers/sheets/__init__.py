"""Reads Excel and OpenDocument workbooks. A cell is read as the text that the sheet shows."""
