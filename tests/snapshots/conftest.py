import os

ABSENT = os.environ.get("RNGCKPT_TEST_ABSENT", "").split()


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(package): left out where RNGCKPT_TEST_ABSENT lists the package")
    config.addinivalue_line("markers", "full: exhaustive or slow, so only `./dev test full` runs it")


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if any(set(mark.args) & set(ABSENT) for mark in item.iter_markers("needs"))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
