"""Runs seeded training programs unwatched and under both ways of scanning, and compares them."""

import argparse
import collections
import itertools
import os
import sys
import tempfile
import textwrap
import time

from fuzz import judging, workers
from fuzz.on_gpu import on_gpu
from fuzz.programs import compiled_program_of, program_of
from fuzz.results import AT_BACKWARD, EVERY_OP, UNWATCHED

SEEDS_PER_BATCH = 20


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse_flags():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, metavar="N", help="the first seed")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--count", type=positive, metavar="N", help="how many seeds (100)")
    length.add_argument("--seconds", type=float, metavar="S", help="start no batch after that")
    cores = len(os.sched_getaffinity(0))
    parser.add_argument(
        "--jobs", type=positive, default=cores, metavar="N", help="how many workers"
    )
    parser.add_argument("--compiled", action="store_true", help="compile them, with aot_eager")
    parser.add_argument("--gpu", action="store_true", help="run them on a CUDA card")
    parser.add_argument("--keep", metavar="FOLDER", help="leave each program there, as SEED.py")
    parser.add_argument(
        "--no-memory-bound", action="store_true", help="judge no memory, as under a sanitizer"
    )
    return parser.parse_args()


def batches_of(flags):
    """Batches begin at fixed seeds, so that a program has the same forerunners in every run."""
    seeds = itertools.count(flags.first)
    make = compiled_program_of if flags.compiled else program_of
    if flags.seconds is None:
        seeds = itertools.islice(seeds, flags.count or 100)
    for _, batch in itertools.groupby(seeds, lambda seed: seed // SEEDS_PER_BATCH):
        made = map(make, batch)
        if programs := list(filter(None, map(on_gpu, made) if flags.gpu else made)):
            yield programs


def for_seconds(batches, seconds):
    started = time.monotonic()
    for batch in batches:
        yield batch
        if seconds is not None and time.monotonic() - started >= seconds:
            return


def judge(program, results, flags, tallies):
    """Prints the failures of one seed, and says whether it has passed."""
    unwatched = results[UNWATCHED]
    tallies["Programs"][f"{program.sort} that {judging.fate_of(unwatched)}"] += 1
    tallies["Traits"].update(program.traits)
    failures = [(UNWATCHED, unwatched.death)] if unwatched.death else []
    for mode in () if unwatched.death else (EVERY_OP, AT_BACKWARD):
        run = (program, unwatched, results[mode], mode)
        failures += [(mode, each) for each in judging.failures_of(*run, not flags.no_memory_bound)]
        tallies["Outcomes"].update(judging.outcomes_of(*run))
        for rule, _, is_true in results[mode].claims:
            tallies["Claims" if is_true is not None else "Claims that could not be judged"][
                rule
            ] += 1
    for mode, failure in failures:
        print(f"seed {program.seed} ({program.sort}), {mode}: {failure}")
    if failures:
        first = max(flags.first, program.seed - program.seed % SEEDS_PER_BATCH)
        again = f"--first {first} --count {program.seed - first + 1}"
        print(
            f"    repeat it with {again}{' --compiled' * flags.compiled}{' --gpu' * flags.gpu}",
            flush=True,
        )
    return not failures


def main():
    flags = parse_flags()
    tallies, verdicts = collections.defaultdict(collections.Counter), collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.keep or scratch
        os.makedirs(folder, exist_ok=True)
        batches = workers.written_ahead(batches_of(flags), folder, lead=2 * flags.jobs)
        workers.load_torch(flags.gpu)
        batches = for_seconds(batches, flags.seconds)
        for program, results in workers.run_all(batches, folder, flags.jobs):
            verdicts[judge(program, results, flags, tallies)] += 1
    for title, tally in tallies.items():
        counts = "\n".join(f"{count:6} {name}" for name, count in sorted(tally.items()))
        print(f"{title}:\n{textwrap.indent(counts, '  ')}")
    print(f"{sum(os.times()[:4]) / verdicts.total():.2f} CPU seconds for each seed")
    print(f"{verdicts[True]} passed, {verdicts[False]} failed")
    return 1 if verdicts[False] else 0


if __name__ == "__main__":
    sys.exit(main())
