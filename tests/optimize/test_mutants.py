"""A seeded share of `python -m tests.optimize.mutants`."""

import dataclasses

import pytest

from jaxrt import kernels
from jaxrt.optimize.select import norms
from tests.optimize.mutants.blocks import BLOCKS
from tests.optimize.mutants.trials import draw, judge, original
from tests.optimize.passes import PASSES

SETS = kernels.instruction_sets()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SETS, reason="the native kernels are not built")]


def test_every_pass_has_a_block():
    assert {rewrite.__name__ for rewrite in PASSES} <= {block.rewrite for block in BLOCKS.values()}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(BLOCKS)))
def test_a_block_is_recognised_and_a_mutant_of_it_agrees_with_jit(seed, name):
    (outcome,) = judge(original(name), SETS[:1]).values()
    assert outcome.fired and not outcome.fault
    mutant = draw(name, seed)
    (outcome,) = judge(mutant, [SETS[seed % len(SETS)]]).values()
    assert not outcome.fault, str(mutant)


def test_a_matcher_that_checks_too_little_is_caught(monkeypatch):
    def careless(editor, root, find=norms._find_root):
        norm = find(editor, root)
        return norm and dataclasses.replace(norm, epsilon=0.1)

    monkeypatch.setattr(norms, "_find_root", careless)
    assert any(judge(draw("rms norm", seed), SETS[:1])[SETS[0]].fault for seed in range(40))
