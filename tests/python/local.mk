EXTRA_DIST += tests/python tests/unedited tests/golden/python
