"""The sample table: its columns, its file, and reading other people's tables into it."""
