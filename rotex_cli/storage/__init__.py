"""The HDF5 index file. `docs/index-format.md` describes what is in it."""
