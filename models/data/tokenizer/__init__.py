"""Text to token ids, from the same files and with the same result as in transformers."""

from .encoding import Tokenizer
from .files import FILES

__all__ = ["FILES", "Tokenizer"]
