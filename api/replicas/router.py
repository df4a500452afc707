"""Ray's consistent hashing, which by itself leaves a replica only once that is full."""

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.request_router import PendingRequest, RunningReplica

from .affinity import is_overloaded


class AffinityRouter(ConsistentHashRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Ray goes through the ranks in order, and takes the idlest replica of each."""
        ranks = await super().choose_replicas(candidate_replicas, pending_request)
        loads = [self._load(replica) for replica in candidate_replicas]
        preferred = [rank for rank in ranks if not is_overloaded(self._load(rank[0]), loads)]
        return [*preferred, candidate_replicas]

    def _load(self, replica: RunningReplica) -> int:
        return self.replica_queue_len_cache.get(replica.replica_id) or 0
