EXTRA_DIST += tests/python tests/unedited tests/cuda tests/golden/python
