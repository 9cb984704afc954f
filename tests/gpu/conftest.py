import pytest

from megatron_ext.precision import true_fp32


@pytest.fixture(autouse=True)
def without_tf32():
    """The limits for fp32 hold in fp32, and NVIDIA's image would multiply in TF32."""
    with true_fp32():
        yield
