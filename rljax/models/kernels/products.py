"""Matrix products, in the forms that a CPU runs fastest. Other devices' compilers find theirs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

MASKED = -1e30  # Finite, so that a query with nothing to see gives no NaN.
COSTLY = "costly"  # What a checkpoint policy calls the results that are worth keeping.


class OneOf(NamedTuple):
    """Matrix `number` of several. Taking it out of a stack would copy it."""

    matrices: tuple[jax.Array, ...]
    number: jax.Array


def contract(
    subscripts: str, left: jax.Array, right: jax.Array, dtype: Any = jnp.float32
) -> jax.Array:
    """An einsum that sums in float32, and rounds only its result to `dtype`."""
    # Accelerators would round float32 inputs unless told not to.
    precision = "highest" if right.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=precision,
        preferred_element_type=dtype,
    )


def tile_product(left: jax.Array, right: jax.Array, over: tuple[int, int] = (1, 0)) -> jax.Array:
    """The same for two matrices inside a kernel, summed `over` one axis of each."""
    return jax.lax.dot_general(
        left.astype(right.dtype),
        right,
        (((over[0],), (over[1],)), ((), ())),
        precision="highest" if right.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )


def contract_then_transpose(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """A CPU is much faster when a product's first operand needs no transposition or repacking."""
    return _stored(contract(subscripts, left, right)).mT


def _stored(x: jax.Array) -> jax.Array:
    """Changes no value, but stops XLA from folding a transposition into a product beside it."""
    return jnp.maximum(x, MASKED)


def at_full_precision(kernel: Callable[..., jax.Array], *inputs: Any) -> jax.Array:
    """Calls a kernel that has no `precision` argument, without letting it round float32 inputs.

    Its backward pass is traced later, outside any context that this call could open.
    """
    if inputs[0].dtype != jnp.float32:
        return kernel(*inputs)
    highest = partial(jax.default_matmul_precision, "highest")

    def forward(*inputs: Any) -> tuple[jax.Array, Callable]:
        with highest():
            return jax.vjp(kernel, *inputs)

    def backward(pullback: Callable, dy: jax.Array) -> tuple:
        with highest():
            return pullback(dy)

    @jax.custom_vjp
    def call(*inputs: Any) -> jax.Array:
        with highest():
            return kernel(*inputs)

    call.defvjp(forward, backward)
    return call(*inputs)


def pad_to(x: jax.Array, size: int, axis: int = -1) -> jax.Array:
    """Adds zeros at the end of one axis."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths) if size > x.shape[axis] else x


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def project(x: jax.Array, kernel: jax.Array, dtype: Any) -> jax.Array:
    """[B, T, in] and [in, out] → [B, T, out], in `dtype`."""
    return contract("bti,io->bto", x, kernel, dtype)


def _project_backward(dtype: Any, inputs: tuple, dy: jax.Array) -> tuple[jax.Array, ...]:
    """The usual gradients, of which a CPU's are faster with a transposed copy of a narrow `x`."""
    x, kernel = inputs
    dy = dy.astype(x.dtype)
    transposed = jax.lax.collapse(x, 0, 2).T
    if x.shape[-1] <= dy.shape[-1]:
        transposed = jax.lax.platform_dependent(transposed, cpu=_stored, default=lambda x: x)
    dkernel = contract("it,to->io", transposed, jax.lax.collapse(dy, 0, 2))
    return contract("bto,io->bti", dy, kernel, x.dtype), dkernel.astype(kernel.dtype)


project.defvjp(
    lambda x, kernel, dtype: (project.fun(x, kernel, dtype), (x, kernel)), _project_backward
)


def project_few(
    x: jax.Array, transposed: jax.Array | OneOf, dtype: Any, *, on_cpu: bool
) -> jax.Array:
    """[..., in] and [out, in] → [..., out]. With few tokens, a CPU wants the weight first."""
    if not on_cpu:
        assert not isinstance(transposed, OneOf)
        return contract("...i,oi->...o", x, transposed, dtype)
    tokens = x.reshape(-1, x.shape[-1])
    if isinstance(transposed, OneOf):
        branches = [partial(contract, "oi,ti->ot", matrix) for matrix in transposed.matrices]
        y = jax.lax.switch(transposed.number, branches, tokens).T
    else:
        y = contract_then_transpose("oi,ti->ot", transposed, tokens.astype(transposed.dtype))
    return y.reshape(*x.shape[:-1], -1).astype(dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: jax.Array, factors: jax.Array, eps: float) -> jax.Array:
    """x / √(mean(x²) + eps) · factors, along the last axis, computed in float32."""
    return (x * _inverse_rms(x, eps) * factors).astype(x.dtype)


def _inverse_rms(x: jax.Array, eps: float) -> jax.Array:
    return jax.lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True) + eps)


def _rms_norm_backward(eps: float, inputs: tuple, dy: jax.Array) -> tuple[jax.Array, ...]:
    """The usual gradients. A CPU takes these sums several times as fast by a product."""
    x, factors = inputs
    inverse = _inverse_rms(x, eps)
    normed = x * inverse
    along = contract("...d,d->...", dy * normed, factors)[..., None] / x.shape[-1]
    dx = (inverse * (dy * factors - normed * along)).astype(x.dtype)
    return dx, contract("...,...d->d", jnp.ones(x.shape[:-1]), dy * normed)


rms_norm.defvjp(
    lambda x, factors, eps: (rms_norm(x, factors, eps), (x, factors)), _rms_norm_backward
)
