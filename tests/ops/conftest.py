from tests.families import family  # noqa: F401
