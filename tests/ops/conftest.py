from tests.support.families import family  # noqa: F401
