EXTRA_DIST += tests/python tests/unedited tests/snapshots tests/cuda tests/golden/python tests/golden/snapshot-1
