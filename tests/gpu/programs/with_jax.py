"""A JAX program: a jitted layer with random numbers, called from Python."""

import jax
import numpy as np

from tests.gpu.programs.steps import MODULUS, create_matrix, serve


def _layer(state, key, weights):
    key, used = jax.random.split(key)
    noise = jax.random.randint(used, state.shape, 0, MODULUS).astype(state.dtype)
    return (state @ weights + noise) % MODULUS, key


def set_up():
    layer = jax.jit(_layer)
    state, weights = jax.device_put(create_matrix(1)), jax.device_put(create_matrix(0))
    key = jax.random.PRNGKey(0)

    def step(_):
        nonlocal state, key
        for _ in range(1000):
            state, key = layer(state, key, weights)
        return np.asarray(state).tobytes()

    return step


if __name__ == "__main__":
    serve(set_up)
