"""`rewards=[...]`: functions that score replies. Any recipe may train by them, and `evaluate` reports them."""
