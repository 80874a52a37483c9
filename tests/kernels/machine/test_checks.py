"""The kernel refuses a program, or buffers, that could take it outside its memory."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxrt.kernels.machine import Buffer, Instruction, View, assemble

pytestmark = pytest.mark.usefixtures("instructions")

X, OUT, WINDOW = Buffer(6), Buffer(6), Buffer(3, parent=Buffer(6))
DATA = np.arange(6, dtype=np.float32)
RESULT = jax.ShapeDtypeStruct((6,), np.float32)


def row(buffer, offset=0, columns=6, stride=1):
    return View(buffer, offset, (1, 1, 1, columns), (0, 0, 0, stride))


def program(*instructions):
    return assemble([Instruction(*parts) for parts in instructions], [X], [OUT], {})


def run(program, x=DATA, result=RESULT):
    return np.asarray(jax.jit(lambda x: program.run([result], x))(x)[0])


NEGATE = program(("floats.neg", (row(OUT), row(X))))
SCALAR = row(X, columns=1, stride=0)
SEEK = "seek", (row(WINDOW, columns=3), row(X, columns=3), SCALAR)


def test_a_sound_program_runs_alone_and_for_each_lane():
    np.testing.assert_array_equal(run(NEGATE), -DATA)
    lanes = np.arange(5 * 6, dtype=np.float32).reshape(5, 6)
    np.testing.assert_array_equal(jax.vmap(lambda x: NEGATE.run([RESULT], x)[0])(lanes), -lanes)


def test_positions_that_come_from_data_stay_inside_their_row():
    entries = View(X, 0, (1, 6, 1, 6), (0, 1, 0, 0))
    out, positions = (row(buffer).broadcast(entries.shape) for buffer in (OUT, X))
    wild = np.array([2**31 - 1, -(2**31), 6, -1, 3, 1], np.int32)
    found = run(program(("pick", (out, entries, positions))), wild, RESULT.update(dtype=np.int32))
    np.testing.assert_array_equal(found, wild[[5, 0, 5, 0, 3, 1]])
    # A sort that writes over its own keys gives nonsense, but ends, and writes only positions.
    over_itself = program(("copy", (row(OUT), row(X))), ("order", (out, entries._replace(buffer=OUT))))
    assert set(run(over_itself, wild, RESULT.update(dtype=np.int32))) <= set(range(6))


UNSOUND = {
    "leaves its buffer": [
        program(("copy", (row(OUT), row(X, offset=1)))),
        program(("shuffle", (row(OUT, offset=4, stride=-1), row(X)))),
        program(("shuffle", (row(OUT), row(X, stride=2**31 - 1)))),
        program(SEEK, ("copy", (row(OUT, columns=4), row(WINDOW, columns=4)))),
        program(("when", (SCALAR, SCALAR), 1), SEEK, ("copy", (row(OUT, columns=3), row(WINDOW, columns=3)))),
    ],
    "writes to an input": [
        program(("copy", (row(X), row(OUT)))),
        program(SEEK, ("copy", (row(WINDOW, columns=3), row(X, columns=3)))),
    ],
    "wrong column stride": [program(("product.matrix", (row(OUT), row(X), SCALAR, row(X, 5, stride=0))))],
    "size out of range": [program(("copy", (row(OUT, columns=0), row(X, columns=0))))],
    "opcode is unknown": [program(("floats.frobnicate", (row(OUT), row(X))))],
    "only a loop or a branch": [program(("copy", (row(OUT), row(X)), 1))],
    "outlasts the program": [program(("when", (SCALAR, SCALAR), 1)), program(("while", (SCALAR,), 1))],
    "too short": [replace(NEGATE, code=NEGATE.code[:-1])],
}


@pytest.mark.parametrize("problem", UNSOUND)
def test_an_unsound_program_is_refused(problem):
    for unsound in UNSOUND[problem]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=problem):
            run(unsound)


@pytest.mark.parametrize(
    ("x", "result", "problem"),
    [
        (DATA[:5], RESULT, "wrong size"),
        (DATA, RESULT.update(shape=(7,)), "wrong size"),
        (DATA.astype(np.float16), RESULT, "the machine's words"),
    ],
)
def test_buffers_that_do_not_fit_the_program_are_refused(x, result, problem):
    with pytest.raises(jax.errors.JaxRuntimeError, match=problem):
        run(NEGATE, x, result)
