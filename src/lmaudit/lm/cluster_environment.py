"""Tell Lightning about the ranks that torchrun or srun started.

Its own `SLURMEnvironment` reads the nodes and the tasks of the whole job, and gives every step one port.
"""

from lightning.fabric.plugins.environments import ClusterEnvironment

from lmaudit.lm.distributed import RankInfo, find_launched_ranks, find_main_endpoint


class LaunchedEnvironment(ClusterEnvironment):
    def __init__(self, ranks: RankInfo) -> None:
        self.ranks = ranks

    @staticmethod
    def detect() -> bool:
        return find_launched_ranks() is not None

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return find_main_endpoint()[0]

    @property
    def main_port(self) -> int:
        return find_main_endpoint()[1]

    def world_size(self) -> int:
        return self.ranks.world_size

    def global_rank(self) -> int:
        return self.ranks.global_rank

    def local_rank(self) -> int:
        return self.ranks.local_rank

    def node_rank(self) -> int:
        return self.ranks.node_rank

    def set_world_size(self, size: int) -> None:
        """Ignore Lightning's value, which assumes that every node has the same number of ranks."""

    def set_global_rank(self, rank: int) -> None:
        """Ignore Lightning's value, which assumes that ranks are numbered node by node."""
