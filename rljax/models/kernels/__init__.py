"""The operations whose best implementation depends on the device.

Four operations have a module for each platform, named OPERATION_PLATFORM. The `portable` version
is plain JAX, runs anywhere, and is the reference for the others. The `gpu` and `tpu` versions are
Pallas kernels, which a CPU can run in an interpreter.

    operation   what it computes                                     platforms
    packed      flash attention over packed rows, for training       portable, gpu, tpu
    paged       attention over the KV cache, for prefill and decode  portable, gpu, tpu
    grouped     the grouped matmul of a mixture of experts           portable, gpu, tpu
    recurrent   one decode step of the gated delta rule              portable, gpu

All the versions of an operation have the same signature. Each is imported by name on first use,
so a kernel that this JAX can't import fails like any other, and can be replaced by the portable
version.

    dispatch.py         Start here. `Kernels` picks the versions, and runs them on each device.
    tiles.py            The tile sizes for each generation of device.
    checks.py           Compares each kernel with its portable version, as a run starts.
    flash_attention.py  The online softmax and the masks, which the attention kernels share.
    delta_rule.py       The gated delta rule (Gated DeltaNet), for training, prefill and decode.
    products.py         Matrix products and RMSNorm, in the forms that a CPU runs fastest.
"""
