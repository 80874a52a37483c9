import numpy as np

from jaxrt.kernels.machine import Buffer, View

WORDS = np.arange(360)


def random_view(random):
    """A view, and the same elements as NumPy has them."""
    view, array = View.over(Buffer(360), (6, 5, 4, 3)), WORDS.reshape(6, 5, 4, 3)
    for axis in np.flatnonzero(random.random(4) < 0.3):
        start, step = random.integers(2), random.integers(1, 3)
        array = array[(slice(None),) * axis + (slice(start, None, step),)]
        view = view.sliced(axis, start, array.shape[axis], step)
    for axis in np.flatnonzero(random.random(4) < 0.2):
        view, array = view.flipped(axis), np.flip(array, axis)
    if random.random() < 0.3:
        axes = random.permutation(4)
        view, array = view.transposed(axes), array.transpose(axes)
    return view, array


def test_views_agree_with_numpy_and_reshape_exactly_when_it_needs_no_copy():
    random = np.random.default_rng(0)
    for _ in range(500):
        view, array = random_view(random)
        np.testing.assert_array_equal(view.read(WORDS), array)
        assert view.span == (array.min(), array.max() + 1)
        assert view.is_whole == np.array_equal(array.ravel(), WORDS)

        first = random.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
        expected = array.reshape(first, 1, -1)
        reshaped = view.reshaped(expected.shape)
        assert (reshaped is not None) == np.shares_memory(expected, WORDS)
        if reshaped is not None:
            np.testing.assert_array_equal(reshaped.read(WORDS), expected)
