"""Matrix products and RMSNorm, written in the forms that a CPU runs fastest.

XLA finds a good form by itself on a GPU or a TPU. Every sum is taken in float32, and float32
inputs are never rounded.

float16 ends at 65,504, which the activations of models such as Gemma pass. So under float16 the
activations stay in float32, and `narrowed` scales each token into range for a product.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

MASKED = -1e30  # A masked score. It is finite, so that a query that sees no key gives no NaN.
COSTLY = "costly"  # The `checkpoint_name` of results that cost too much to recompute.
_FLOAT16_TOP_EXPONENT = 15  # A narrowed token's values are below 2 to this power.
_LEAST_EXPONENT = -100  # A smaller factor would underflow in float32.


class MatrixChoice(NamedTuple):
    """Stands for `matrices[number]`, with a traced `number`. Indexing a stack would copy it."""

    matrices: tuple[jax.Array, ...]
    number: jax.Array


def activation_dtype(dtype: Any) -> str:
    """Returns the dtype of the activations around matrix products in `dtype`."""
    return "float32" if jnp.dtype(dtype) == jnp.float16 else jnp.dtype(dtype).name


def narrowed(array: jax.Array, dtype: Any, axis: int = -1) -> tuple[jax.Array, jax.Array | float]:
    """Casts an operand to `dtype`, and returns it with the factor to multiply its product by.

    For float16, each vector along the summed `axis` is first divided by the power of two that
    brings it just under the largest float16. For any other dtype the factor is 1.
    """
    if jnp.dtype(dtype) != jnp.float16:
        return array.astype(dtype), 1.0
    array = array.astype(jnp.float32)
    _, exponent = jnp.frexp(jnp.abs(array).max(axis, keepdims=True))
    exponent = jnp.maximum(exponent - _FLOAT16_TOP_EXPONENT, _LEAST_EXPONENT)
    factor = jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)  # Exactly 2ᵉ.
    return (array / factor).astype(dtype), factor


def contract(
    subscripts: str, left: jax.Array, right: jax.Array, dtype: Any = jnp.float32
) -> jax.Array:
    """Returns the einsum of two arrays, summed in float32 and then rounded to `dtype`."""
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=_precision_for(right),
        preferred_element_type=dtype,
    )


def contract_then_transpose(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `contract(...).mT`, and keeps XLA from swapping the operands to save the transpose.

    A CPU is much faster when a product's first operand needs no transposition or repacking.
    """
    return materialized(contract(subscripts, left, right)).mT


def tile_product(left: jax.Array, right: jax.Array, over: tuple[int, int] = (1, 0)) -> jax.Array:
    """Multiplies two matrices inside a Pallas kernel, summing in float32 `over` an axis of each."""
    left_axis, right_axis = over
    return jax.lax.dot_general(
        left.astype(right.dtype),
        right,
        (((left_axis,), (right_axis,)), ((), ())),
        precision=_precision_for(right),
        preferred_element_type=jnp.float32,
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def project(inputs: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
    """Multiplies `inputs` [B, T, in] by `weight` [in, out], giving [B, T, out] in `dtype`."""
    inputs, factor = narrowed(inputs, weight.dtype)
    return contract("bti,io->bto", inputs, weight, dtype) * factor


def _project_forward(inputs: jax.Array, weight: jax.Array, dtype: Any) -> tuple[jax.Array, tuple]:
    return project.fun(inputs, weight, dtype), (inputs, weight)


def _project_backward(dtype: Any, residuals: tuple, doutput: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the usual gradients. A CPU is faster with a transposed copy of narrow inputs."""
    inputs, weight = residuals
    transposed, input_factor = narrowed(jax.lax.collapse(inputs, 0, 2).T, weight.dtype)
    if inputs.shape[-1] <= doutput.shape[-1]:
        transposed = jax.lax.platform_dependent(
            transposed, cpu=materialized, default=lambda array: array
        )
    by_output, output_factor = narrowed(jax.lax.collapse(doutput, 0, 2), weight.dtype, axis=0)
    dweight = contract("it,to->io", transposed, by_output) * input_factor * output_factor
    by_token, token_factor = narrowed(doutput, weight.dtype)
    dinputs = contract("bto,io->bti", by_token, weight, inputs.dtype) * token_factor
    return dinputs, dweight.astype(weight.dtype)


project.defvjp(_project_forward, _project_backward)


def project_few_tokens(
    inputs: jax.Array, transposed: jax.Array | MatrixChoice, dtype: Any, *, on_cpu: bool
) -> jax.Array:
    """Multiplies `inputs` [..., in] by a transposed weight [out, in], giving [..., out].

    It is for decoding. With few tokens, a CPU is faster with the weight as the first operand.
    """
    if not on_cpu:
        assert not isinstance(transposed, MatrixChoice)
        return contract("...i,oi->...o", inputs, transposed, dtype)
    tokens = inputs.reshape(-1, inputs.shape[-1])
    if isinstance(transposed, MatrixChoice):
        branches = [partial(contract, "oi,ti->ot", matrix) for matrix in transposed.matrices]
        output = jax.lax.switch(transposed.number, branches, tokens).T
    else:
        output = contract_then_transpose("oi,ti->ot", transposed, tokens.astype(transposed.dtype))
    return output.reshape(*inputs.shape[:-1], -1).astype(dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(inputs: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    """Returns inputs / √(mean(inputs²) + eps) · weight over the last axis, computed in float32."""
    return (inputs * _inverse_rms(inputs, eps) * weight).astype(inputs.dtype)


def _rms_norm_forward(inputs: jax.Array, weight: jax.Array, eps: float) -> tuple[jax.Array, tuple]:
    return rms_norm(inputs, weight, eps), (inputs, weight)


def _rms_norm_backward(eps: float, residuals: tuple, doutput: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the usual gradients. A CPU takes the sums several times as fast as products."""
    inputs, weight = residuals
    inverse_rms = _inverse_rms(inputs, eps)
    normed = inputs * inverse_rms
    along_normed = contract("...d,d->...", doutput * normed, weight)[..., None] / inputs.shape[-1]
    dinputs = (inverse_rms * (doutput * weight - normed * along_normed)).astype(inputs.dtype)
    dweight = contract("...,...d->d", jnp.ones(inputs.shape[:-1]), doutput * normed)
    return dinputs, dweight


rms_norm.defvjp(_rms_norm_forward, _rms_norm_backward)


def at_full_precision(kernel: Callable[..., jax.Array], *inputs: Any) -> jax.Array:
    """Calls a kernel that has no `precision` argument, without letting it round float32 inputs.

    A context manager alone won't do, since the backward pass is traced after it has closed.
    """
    if inputs[0].dtype != jnp.float32:
        return kernel(*inputs)
    highest_precision = partial(jax.default_matmul_precision, "highest")

    @jax.custom_vjp
    def call(*inputs: Any) -> jax.Array:
        with highest_precision():
            return kernel(*inputs)

    def forward(*inputs: Any) -> tuple[jax.Array, Callable]:
        with highest_precision():
            return jax.vjp(kernel, *inputs)

    def backward(pullback: Callable, doutput: jax.Array) -> tuple:
        with highest_precision():
            return pullback(doutput)

    call.defvjp(forward, backward)
    return call(*inputs)


def pad_to(array: jax.Array, size: int, axis: int = -1) -> jax.Array:
    """Pads one axis with zeros at its end, up to `size`."""
    if size <= array.shape[axis]:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def materialized(array: jax.Array) -> jax.Array:
    """Returns the array through an operation that the compiler can't remove.

    On a CPU, that stops XLA from folding a transpose into a product beside it. It also makes LLVM
    vectorize a copy with a short last axis, which it would unroll into moves of single numbers.
    The operation is a maximum, so it changes only values below `MASKED` or the dtype's range.
    """
    return jnp.maximum(array, max(MASKED, float(jnp.finfo(array.dtype).min)))


def _precision_for(operand: jax.Array) -> str | None:
    """Returns a product's precision. By default, accelerators round float32 operands."""
    return "highest" if operand.dtype == jnp.float32 else None


def _inverse_rms(inputs: jax.Array, eps: float) -> jax.Array:
    mean_square = jnp.mean(jnp.square(inputs.astype(jnp.float32)), -1, keepdims=True)
    return jax.lax.rsqrt(mean_square + eps)
