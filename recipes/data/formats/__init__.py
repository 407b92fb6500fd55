"""Work out what a row means: its columns and messages become a chat, a pair or a document."""
