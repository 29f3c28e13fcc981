EXTRA_DIST += tests/python
