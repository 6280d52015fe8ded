"""The code that carries out a mode, and the choice among it. No Flax here."""

from .choice import describe, use_backend

__all__ = ["describe", "use_backend"]
