"""This package implements the `cann-bench` command and its benchmark suites."""
