import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxrt
from tests.runtime.subjects import Memory


@pytest.fixture(scope="session")
def plan():
    return jaxrt.Plan(Memory(), "f32[2,3]")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user with an empty cache folder and no settings. JAX's own are put back afterwards."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAXRT_CACHE", raising=False)
    (tmp_path / "file").touch()
    before = {name: value for name, value in jax.config.values.items() if "_cache_" in name}
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
