import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests compile hundreds of tiny programs and run each a few times, so XLA need not optimise."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
