"""The core of DCNv3 and DCNv4."""
