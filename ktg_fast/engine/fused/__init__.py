"""Networks on the fused convolution kernels. `choice` and `trial` can be imported without Triton."""
