"""Random views of stored images: presets, their draws and the kernels that apply them."""
