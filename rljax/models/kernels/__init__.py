"""The operations whose best implementation depends on the device.

portable.py has every operation in plain JAX, which runs anywhere and is the reference. gpu.py has
each as a Pallas kernel, and tpu.py has three of them. A CPU can run the kernels in an interpreter.

    operation   function             what it computes                               on a TPU
    packed      attend_packed        flash attention over packed rows, in training  a kernel
    paged       attend_paged         attention over the KV cache, in sampling       a kernel
    grouped     multiply_grouped     the grouped matmul of a mixture of experts     a kernel
    quantized   multiply_quantized   the product with a quantized matrix            portable
    recurrent   recurrent_step       one decode step of the gated delta rule        portable

All the versions of an operation have the same signature. A platform's module is imported on first
use, so a kernel that this JAX can't import fails like any other. `check_kernels` in models/spec.py
decides on the fallback from a failed kernel to its portable version.

    dispatch.py    Start here. `Kernels` picks the versions, and runs them on each device.
    tiles.py       The tile sizes for each generation of device.
    checks.py      Compares each kernel with its portable version, as a run starts.
    delta_rule.py  The gated delta rule (Gated DeltaNet), for training, prefill and decode.
    products.py    Matrix products and RMSNorm, in the forms that a CPU runs fastest.
"""
