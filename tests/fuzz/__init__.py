"""A differential fuzzer: seeded training programs, unwatched and under both ways of scanning.

    PYTHONPATH=tests python -m fuzz --count 100

`programs` makes a program from a seed, out of `lines`, `faults` and `loops`. `running` runs one,
`workers` gives it a process, and `judging` says what fails a seed.
"""
