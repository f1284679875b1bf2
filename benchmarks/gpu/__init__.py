"""`make gpu-check`: the GPU tests, then real architectures served beside their bare forward and beside Triton."""
