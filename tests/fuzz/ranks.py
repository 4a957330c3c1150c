"""Random jobs of 2 to 4 ranks with sub-groups, of which most have one divergence planted."""

import random
import textwrap
from dataclasses import dataclass

FAULTS = ("skip", "silent skip", "branch", "loop", "break", "handler", "return", "size", "stuck")


@dataclass(frozen=True)
class RandomJob:
    source: str
    fault: str | None
    timeout: int


def indent(text):
    return textwrap.indent(text, "    ")


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ranks = self.random.randint(2, 4)
        self.groups = {"None": list(range(self.ranks))}
        for number in range(self.random.randint(1, 2)):
            members = self.random.sample(range(self.ranks), self.random.randint(2, self.ranks))
            self.groups[f"groups[{number}]"] = sorted(members)
        self.helpers = []
        self.fault = None if seed % 4 == 3 else FAULTS[seed % len(FAULTS)]

    def collective(self, group):
        size, members = self.random.choice([1, 4, 4, 7]), self.groups[group]
        value = f"torch.ones({size})"
        parts = f"[torch.empty({size}) for _ in {members}]"
        return self.random.choice(
            [
                f"step({group})",
                f"dist.all_reduce({value}, group={group})",
                f"dist.all_reduce({value}, group={group}, async_op=True).wait()",
                f"dist.broadcast({value}, {members[0]}, group={group})",
                f"dist.all_gather({parts}, {value}, group={group})",
                f"dist.all_gather_object([None] * {len(members)}, [0] * rank, group={group})",
                f"dist.barrier(group={group})",
            ]
        )

    def by_design(self, group):
        """The ranks go different ways here, and meet all the same."""
        first, second = self.random.sample(self.groups[group], 2)
        meet, share = (
            f"dist.barrier(group={group})",
            f"dist.broadcast(torch.ones(3), {first}, group={group})",
        )
        return self.random.choice(
            [
                f"if rank != {first}:\n    {meet}\n"
                f"torch.ones(2).exp()\nif rank == {first}:\n    {meet}",
                f"if rank == {first}:\n    {share}\nelse:\n    {share}",
                f"if rank == {first}:\n    torch.randn(3).sum().item()",
                "for _ in range(rank):\n    torch.randn(3).tanh()",
                f"if rank == {first}:\n    dist.send(torch.ones(2), {second})\n"
                f"if rank == {second}:\n    dist.recv(torch.empty(2), {first})",
            ]
        )

    def in_helper(self, body):
        name = f"helper_{len(self.helpers)}"
        self.helpers.append(f"def {name}(rank, number, groups):\n{indent(body)}\n")
        return f"{name}(rank, number, groups)"

    def wrap(self, body):
        """All ranks of the group run the body alike, and do so in round 2."""
        ways = [
            lambda: f"if number % 2 == 0:\n{indent(body)}",
            lambda: f"if torch.tensor(number) < 4:\n{indent(body)}",
            lambda: f"for _ in range(2):\n{indent(body)}",
            lambda: f"with torch.enable_grad():\n{indent(body)}",
            lambda: f"try:\n{indent(body)}\nexcept KeyError:\n    pass",
            lambda: (
                "for _ in DataLoader([1, 2]):\n    if number == 1:\n        continue\n"
                + indent(body)
            ),
            lambda: self.in_helper(body),
            lambda: self.in_helper(f"if number == 3:\n    return\n{body}"),
        ]
        return self.random.choice(ways)()

    def block(self, group, depth, planted=None):
        parts = [
            self.random.choice([self.collective, self.collective, self.by_design])(group)
            for _ in range(self.random.randint(0 if planted else 1, 2))
        ]
        if depth > 0 and (planted or self.random.random() < 0.5):
            planted = self.wrap(self.block(group, depth - 1, planted))
        if planted:
            parts.insert(self.random.randint(0, len(parts)), planted)
        return "\n".join(parts)

    def divergence(self, group):
        odd = f"(rank, number) == ({self.random.choice(self.groups[group])}, 2)"
        call = indent(self.collective(group))
        loop = "for turn in range(3):"
        tested = f"torch.tensor({odd} and turn == 1)"
        return {
            "skip": lambda: f"{loop}\n    if {tested}:  # <- blame\n        continue\n{call}",
            "silent skip": lambda: (
                f"{loop}\n    if {odd} and turn:  # <- blame\n        continue\n{call}"
            ),
            "branch": lambda: f"if {odd}:  # <- blame\n{call}",
            "loop": lambda: f"for _ in range(2 + ({odd})):  # <- blame\n{call}",
            "break": lambda: f"{loop}\n{call}\n    if {tested}:  # <- blame\n        break",
            "handler": lambda: (
                f"try:\n    torch.ones(2 + ({odd})) + torch.ones(2)\n{call}\n"
                "except RuntimeError as error:  # <- blame\n    assert 'gloo' not in str(error)"
            ),
            "return": lambda: self.in_helper(f"if {odd}:  # <- blame\n    return\n{call.strip()}"),
            "size": lambda: (
                f"rows = torch.randn(3 + ({odd}), 2)  # <- blame\n"
                f"dist.all_reduce(rows.tanh(), group={group})"
            ),
            "stuck": lambda: f"if {odd}:\n    time.sleep(600)  # <- blame\n{call.strip()}",
            None: lambda: (
                f"if {odd} and not slept:\n    slept.append(time.sleep(4))\n{call.strip()}"
            ),
        }[self.fault]()

    def write(self):
        faulty = self.random.choice(list(self.groups))
        sections = []
        for group, members in self.groups.items():
            planted = self.divergence(group) if group == faulty else None
            body = self.block(group, self.random.randint(0, 2), planted)
            sections.append(body if group == "None" else f"if rank in {members}:\n{indent(body)}")
        self.random.shuffle(sections)
        subgroups = list(self.groups.values())[1:]
        rounds = "for number in range(5):\n" + indent("\n".join(sections))
        made = f"groups = [dist.new_group(each, timeout=TIMEOUT) for each in {subgroups}]"
        ending = "\ndist.barrier()" * (self.fault is None or self.random.random() < 0.5)
        train = f"def train(rank):\n{indent(made)}\n{indent(rounds + ending)}\n"
        source = "\n".join(["slept = []", *self.helpers, train, f"fork_ranks({self.ranks})\n"])
        return RandomJob(source, self.fault, 6 if self.fault == "stuck" else 60)


def job_of(seed):
    return Writer(seed).write()
