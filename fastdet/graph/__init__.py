"""A network as typed nodes, which every model family builds and every backend runs."""
