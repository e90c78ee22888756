"""The processes that train together. This one stands for a process on its own."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Group:
    rank = 0
    size = 1
    restarted = False  # by the launcher, after a failure

    @property
    def is_main(self) -> bool:
        """Only the main process writes and reports."""
        return self.rank == 0

    @property
    def share(self) -> slice:
        """This process's part of any list."""
        return slice(self.rank, None, self.size)

    def device_name(self, wanted: str) -> str:
        return wanted

    def wrap(self, network: Any) -> Any:
        """The network in a form whose backward pass averages gradients over the group."""
        return network

    def sum(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def gather(self, value: Result) -> list[Result]:
        """Every process's value, by rank."""
        return [value]

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Runs `work` in the main process, and gives all of them its result or its error."""
        return work()

    def from_each(self, work: Callable[[], Result]) -> list[Result]:
        """Runs `work` in every process, and gives all of them the results, or any one's error."""
        return [work()]

    def map(
        self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]
    ) -> Sequence[Result]:
        """`work(items)`, shared out so that each item is handled exactly once."""
        if self.size == 1:
            return work(items)
        parts = self.from_each(lambda: work(items[self.share]))
        return [parts[index % self.size][index // self.size] for index in range(len(items))]


ALONE = Group()


def is_launched() -> bool:
    """Whether `torchrun` started this process."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def is_main_process() -> bool:
    return not is_launched() or os.environ["RANK"] == "0"
