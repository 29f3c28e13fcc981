"""The C library, the one context of this process, and the stop signal."""
