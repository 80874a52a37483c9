"""Matrix products and determinants."""

from typing import Literal

import jax.numpy as jnp

from jaxrt.onnx.table import Array, operator


@operator("MatMul")
def _matmul(a: Array, b: Array) -> Array:
    return a @ b


@operator("Gemm")
def _gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Literal[0, 1] = 0,
    transB: Literal[0, 1] = 0,
) -> Array:
    if b.ndim != 2:
        raise ValueError("its second input must be a matrix")
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta:
        y = y + (c if beta == 1 else beta * c)
    return y.astype(a.dtype)


@operator("Einsum")
def _einsum(*operands: Array, equation: str) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *operands).astype(operands[0].dtype)


@operator("Det")
def _determinant(x: Array) -> Array:
    return jnp.linalg.det(x.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)
