"""The CUDA route on fake tensors, on a machine without a GPU. It sees no values, races or kernels."""
