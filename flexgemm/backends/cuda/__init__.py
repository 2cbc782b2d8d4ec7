"""The GPU backend: print the IR as CUDA, compile it with NVRTC, keep the cubin, and launch it through the driver."""
