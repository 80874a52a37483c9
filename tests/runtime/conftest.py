import pytest

import jaxrt
from tests.runtime.subjects import Memory


@pytest.fixture(scope="session")
def plan():
    return jaxrt.Plan(Memory(), "f32[2,3]")
