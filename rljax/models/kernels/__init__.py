"""The arithmetic whose best form depends on the device. Each kernel has a portable version."""
