"""A jaxpr as a graph that can be read by meaning, whatever its layouts and spellings.

- `program` flattens a jaxpr into nodes and wires.
- `indices` names axes as an einsum does, so that they can be followed through reshapes.
- `view` walks from a value back to where it was computed, and keeps track of its indices.
- `algebra` reads a value as a sum, a product or a choice.
- `run` evaluates a program, with matches in place of the nodes that they stand for.
"""
