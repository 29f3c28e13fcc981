# shellcheck shell=bash
# The Pythons that the test suites would otherwise install one by one.

dev_pythons() {
    need_python
    [[ ! ${RNGCKPT_PYTHON:-} ]] || return 0
    make_python transformers4
    make_python loggers
    if conda_tool >/dev/null; then make_python oldest; fi
}
