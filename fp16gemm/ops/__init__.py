"""The operations of a transformer, each with a reference and a table of fused implementations."""
