EXTRA_DIST += tests/python tests/golden/python
