"""The engines that run a schedule: GPU kernels, the native CPU kernel, and plain XLA."""
