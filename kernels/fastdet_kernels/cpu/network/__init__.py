"""The kernels that run the layers of a network."""
