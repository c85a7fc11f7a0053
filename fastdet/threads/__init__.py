"""How fastdet uses threads.

Work that ends, such as a batch, is split over the pool in `fastdet_kernels.cpu.threads`. `lanes`
does that by images, and `openmp` keeps PyTorch's own threads from competing with the pool.
Work that streams, such as decoding, gets a `crew` of threads that may block, joined by `channel`s.
`cores` says how many threads are worth starting.
"""

CAMERA_THREAD = "fastdet-camera"
"""The name of a thread that reads a camera. It can stay blocked for a few seconds."""
