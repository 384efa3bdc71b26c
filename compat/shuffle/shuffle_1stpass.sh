#!/bin/sh
# shuffle.shuffle_1stpass_large_strings, by the interpreter in PYTHON.
# Python would otherwise look in the current folder first, which may hold the toolkit's own code.
export PYTHONSAFEPATH=1
exec "${PYTHON:-python3}" -m shuffle.shuffle_1stpass_large_strings "$@"
