"""Runs a product or a fused operation on each device's shard."""
