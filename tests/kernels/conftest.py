import pytest

from jaxrt import kernels


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instructions(request, monkeypatch):
    """Runs a test once for each instruction set. It applies to whatever is traced during the test."""
    if request.param not in kernels.instruction_sets():
        pytest.skip(f"no {request.param} kernels: they are not built, or the processor cannot run them")
    monkeypatch.setenv("JAXRT_KERNELS", request.param)
    return request.param
