"""Fatal signals at random moments of training. ``TORCHBLAME_SIGNALS=500`` sends that many."""

import json
import os
import re

from support import python, write_script
from support.deaths import PRELUDE

# Each victim writes down the line that it is about to run, where the parent can read it afterwards.
PROGRAM = """
import json, random
from torchblame._launch.deaths import report_of_death
from torchblame._launch.records import records_of

SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, 15)
board = np.frombuffer(mmap.mmap(-1, 64), np.int64)
TRAINER, HELPER, WORKER, WORKERS_PID, STEPS, CRASHER = range(6)

def at(who):
    board[who] = sys._getframe(1).f_lineno
    if board[CRASHER] == who and random.random() < 0.2: kernels.read_at(None)

class Rows(Dataset):
    def __len__(self): return 1 << 16
    def __getitem__(self, index):
        board[WORKERS_PID] = os.getpid()
        at(WORKER); row = torch.randn(64)
        at(WORKER); return row.tanh()

def help_out():
    while True:
        at(HELPER); sum(range(2000))
        at(HELPER); torch.randn(64, 64).sum()
        at(HELPER); time.sleep(0.001)

def train(workers):
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
    context = "fork" if workers else None
    batches = iter(DataLoader(Rows(), 2, num_workers=workers, multiprocessing_context=context))
    threading.Thread(target=help_out, daemon=True).start()
    while True:
        at(TRAINER); x = next(batches)
        at(TRAINER); loss = (model(x) - x).square().mean()
        at(TRAINER); loss.backward()
        at(TRAINER); model.zero_grad(); board[STEPS] += 1

def is_gone(process):
    try: return open(f"/proc/{process}/stat").read().rpartition(")")[2].split()[0] == "Z"
    except OSError: return True

for seed in range(int(sys.argv[1])):
    choose = random.Random(seed)
    workers, number = choose.randrange(2), choose.choice(SIGNALS)
    board[:], board[CRASHER] = 0, -1
    if (child := os.fork()) == 0:
        try: train(workers)
        finally: os._exit(1)
    while board[STEPS] < 2: time.sleep(0.001)
    time.sleep(choose.uniform(0, 0.02))
    who = choose.choice((TRAINER, HELPER, WORKER))
    if is_sent := choose.random() < 0.6:
        who = WORKER if who == WORKER and workers and number != 15 else TRAINER
    else:
        number = signal.SIGSEGV
    victim = int(board[WORKERS_PID]) if who == WORKER else child
    began = time.monotonic()
    os.kill(victim, number) if is_sent else board.__setitem__(CRASHER, who)
    while not is_gone(victim) and time.monotonic() < began + 60: time.sleep(0.001)
    seconds, lines = time.monotonic() - began, board[:3].tolist()
    os.killpg(child, 9)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    own = [each for each in records_of() if each.process == victim and each.about.birth]
    report = report_of_death(max(own, key=lambda each: each.wall_time))
    for each in records_of():
        if not each.is_first_process: each.remove()
    lines = [lines[who]] + [lines[WORKER]] * (who == TRAINER and not workers)
    facts = dict(seed=seed, number=number, is_sent=is_sent, seconds=seconds, lines=lines)
    print(json.dumps(facts | dict(status=status if victim == child else None, report=report)))
"""


def lines_until_next_mark(source, line):
    """A thread that has written down a line is on that one, or on its way to writing the next."""
    who = re.search(r"at\(\w+\)", source[line - 1])[0]
    marks = [number for number, text in enumerate(source, 1) if who in text]
    if line != marks[-1]:
        return {line, line + 1}
    return {line, marks[0] - 2, marks[0] - 1, marks[0]}


def line_of_program(stack):
    return [frame["line"] for frame in stack if frame["function"] != "at"][-1]


def test_each_ends_by_its_signal_and_none_names_a_line_that_it_was_not_on(tmp_path):
    count = int(os.environ.get("TORCHBLAME_SIGNALS", "60"))
    script = write_script(tmp_path, PRELUDE + PROGRAM)
    done = python("-m", "torchblame", script, count, cwd=tmp_path, timeout=60 + count)
    deaths = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(deaths) == count, done.stderr
    source = script.read_text().splitlines()
    with_place = 0
    for death in deaths:
        report, marked = death["report"], death["lines"]
        assert death["seconds"] < 5 and death["status"] in (None, -death["number"]), death
        blame = report["blame"]
        if not death["is_sent"]:
            assert line_of_program(blame["stack"]) == marked[0], death
            assert "kernels.read_at" in blame["source"], death
            continue
        assert blame["line"] is None and not report["evidence"]["death"]["is_in_torchblame"], death
        possible = set().union(*(lines_until_next_mark(source, line) for line in marked))
        for place in report["related"]:
            with_place += 1
            assert place["function"] == "at" or place["line"] in possible, death
    assert with_place > count // 4
