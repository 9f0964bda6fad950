"""Chooses which cases of a test `make test` runs."""

import pytest


def slow_except(quick, names):
    """Parameters for all of `names`, marked slow unless they are among `quick`."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
