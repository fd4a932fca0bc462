from tests.backends.ascend.conftest import simulator

__all__ = ["simulator"]
