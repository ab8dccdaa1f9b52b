from tests.recovery.conftest import here, text  # noqa: F401
