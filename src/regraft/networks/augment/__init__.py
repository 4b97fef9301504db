"""Data augmentation: named presets, their random parameters, and the kernels that apply them on a CPU or a GPU."""
