"""The output grid, the registration target and atlases."""
