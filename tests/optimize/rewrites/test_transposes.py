import pytest

from jaxrt.optimize.rewrites.transposes import read_untransposed
from tests.optimize import passes


@pytest.mark.parametrize("model", [lambda x, w: x @ w.T, lambda x, w: w.T @ x])
def test_a_matrix_is_read_as_it_lies(model):
    x, w = passes.normal(0, (8, 8), (8, 8))
    graph = passes.applied([read_untransposed], model, x, w=w).agrees().graph
    assert [operation.kind for operation in graph.operations] == ["dot_general"]
