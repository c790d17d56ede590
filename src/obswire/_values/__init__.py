"""Nested values of arrays: walking them, joining them, and viewing them as tensors or tables.

This package imports no other package of obswire, and no Ray.
"""
