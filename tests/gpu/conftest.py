import pytest

from megatron_ext.precision import true_fp32
from megatron_ext.qualify.correctness.training import write_tokens
from tests.gpu import launches


@pytest.fixture(autouse=True)
def without_tf32():
    """The limits for fp32 hold in fp32, and NVIDIA's image would multiply in TF32."""
    with true_fp32():
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("data") / "tokens"
    launches.python("-c", f"from {write_tokens.__module__} import *; write_tokens({str(prefix)!r})")
    return prefix


@pytest.fixture
def launch(data, tmp_path_factory):
    """`launch("--bf16 --save", folder, VARIABLE="value")`"""
    return lambda *words, **variables: launches.launch(
        data, tmp_path_factory.mktemp("tensorboard"), *words, **variables
    )
