"""BERT and its trainer."""
