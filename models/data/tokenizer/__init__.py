"""Text to token ids, from the same files and with the same result as in transformers."""

from .encoding import Tokenizer
from .files import FILES
from .offsets import Offsets

__all__ = ["FILES", "Offsets", "Tokenizer"]
