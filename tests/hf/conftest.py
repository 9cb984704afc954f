import pytest


@pytest.fixture(autouse=True)
def no_code_from_another_test(private_code_cache):
    pass
