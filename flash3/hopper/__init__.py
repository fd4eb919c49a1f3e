"""The host side of the Hopper kernels: tilings, launches and the kernel cache."""
