"""`teacher.name=`: a frozen model that the trained one learns from. Any recipe or command may use it."""
