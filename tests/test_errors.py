import sys

import pytest

from jaxrt.errors import Error, require


@pytest.mark.parametrize(("module", "package"), [("h5py", "h5py"), ("sklearn.datasets", "scikit-learn")])
def test_a_missing_extra_gives_a_command_that_needs_no_clone(module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Error, match=f"^This needs .* `some` extra, or run: pip install {package}$"):
        require(module, "some", "This")
