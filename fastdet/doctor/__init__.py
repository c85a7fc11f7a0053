"""Checking a machine: what `fastdet doctor` shows, and the trial before a GPU is first used."""
