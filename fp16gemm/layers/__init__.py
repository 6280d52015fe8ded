"""What the linen and NNX layers share."""
