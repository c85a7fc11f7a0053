"""The format of an output folder, and the reading of it. Importing this loads no PyTorch.

A source's results are its `records`, which a video appends to a `journal`, and the `formats` and
`drawings` that are made from them. `paths` names those files, and the `ledger` says whose they are.
"""
