"""Has a product read a matrix of weights as it lies, where the model writes `x @ w.T`."""

from jaxrt.optimize.rewriter import Rewriter


def read_untransposed(editor: Rewriter) -> None:
    """XLA does this for its own products, but would copy the matrix at each turn for the machine's."""
    for product in editor.find("dot_general"):
        inputs, (contracted, batch) = list(product.inputs), product.params["dimension_numbers"]
        axes = list(contracted)
        for side, x in enumerate(product.inputs):
            turn = editor.producer(x, "transpose")
            is_matrix = x.ndim == 2 and len(axes[side]) == 1 and not batch[side]
            if turn and is_matrix and editor.is_static(x):
                inputs[side], axes[side] = turn.inputs[0], (turn.params["permutation"][axes[side][0]],)
        if tuple(inputs) != product.inputs:
            editor.rewire(product, inputs, dimension_numbers=(tuple(axes), batch))
