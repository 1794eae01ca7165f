import pytest


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch = pytest.importorskip("torch")
    yield
    torch._dynamo.reset()
