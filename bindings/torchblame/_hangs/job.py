"""The accounts of all ranks, and who among them is in which group."""

from collections.abc import Callable, Iterable, Sequence

from torchblame._hangs.account import Account


class Job:
    def __init__(self, accounts: Iterable[Account], has_source: Callable[[str], bool]) -> None:
        """``has_source`` is false for a file that may no longer hold the code which ran."""
        self.accounts = {each.rank: each for each in sorted(accounts, key=lambda each: each.rank)}
        self.size = max(each.ranks for each in self.accounts.values())
        self.has_source = has_source
        # A member is -1 if neither the group's making nor its own account tells who it is.
        self.members: dict[str, Sequence[int]] = {}
        inferred: dict[str, list[int]] = {}
        for account in self.accounts.values():
            for name, group in account.groups.items():
                if group.members is not None:
                    self.members[name] = group.members
                elif 0 <= group.own_rank < group.size:
                    inferred.setdefault(name, [-1] * group.size)[group.own_rank] = account.rank
        self.members = inferred | self.members

    def rank_of(self, group: str, rank_in_group: int) -> int | None:
        members = self.members.get(group, ())
        is_known = 0 <= rank_in_group < len(members) and members[rank_in_group] >= 0
        return members[rank_in_group] if is_known else None
