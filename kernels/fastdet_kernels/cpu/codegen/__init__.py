"""Turning Python into machine code: Numba with a safe cache, and traced vector code."""
