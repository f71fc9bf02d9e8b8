"""The CUDA route on fake tensors, on a machine without a GPU. docs/gpu.md says what that can and cannot show."""
