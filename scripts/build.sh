# shellcheck shell=bash

dev_build() { build_and_install; }
