"""Darknet models: a .cfg file that describes the network, and a .weights file."""

from fastdet.models.darknet.architecture import Architecture, read_architecture
from fastdet.models.darknet.loading import load_darknet
from fastdet.models.darknet.network import darknet_graph
from fastdet.models.darknet.weights import read_weights

__all__ = ["Architecture", "darknet_graph", "load_darknet", "read_architecture", "read_weights"]
