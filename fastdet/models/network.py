"""What a model family needs, to bring a network that is no `Graph`."""

from fastdet.backends.forward import Forward, Network

__all__ = ["Forward", "Network"]
