"""A module's own convolutions, each as a graph of one node."""
