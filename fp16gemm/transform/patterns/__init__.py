"""What `with_precision` looks for: a file for each operation, and for the parts that they share.

A pattern is a function from a value to a `Match` that computes it, or to None. It reads the
formula backwards with `graph.algebra`, takes every constant from the graph, and names no model. At
a step that it does not understand it raises `Miss`, and the code stays as written.
"""
