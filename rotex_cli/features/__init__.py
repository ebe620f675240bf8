"""Descriptor extraction, one module or package per method. No file or index I/O."""
