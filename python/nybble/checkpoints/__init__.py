"""Reads and writes public checkpoint formats. Its modules import Transformers."""
