"""A CuPy program: cuBLAS, and a kernel that NVRTC compiles."""

import cupy

from tests.gpu.programs.steps import MODULUS, create_matrix, serve


def set_up():
    wrap = cupy.ElementwiseKernel("float32 x", "float32 y", f"y = (int(x) + i) % {MODULUS}", "wrap")
    state, weights = cupy.asarray(create_matrix(1)), cupy.asarray(create_matrix(0))

    def step(_):
        nonlocal state
        for _ in range(1500):
            state = wrap(state @ weights)
        return cupy.asnumpy(state).tobytes()

    return step


if __name__ == "__main__":
    serve(set_up)
