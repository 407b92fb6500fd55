"""The figures of one kind of task each. Which of them fit is told from the references."""
