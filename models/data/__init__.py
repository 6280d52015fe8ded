"""Users' files, as text, tables and tokens."""
