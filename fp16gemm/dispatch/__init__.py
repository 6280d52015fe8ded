"""Which kernel runs a call: `table` lists them, and `select` picks one for a card."""
