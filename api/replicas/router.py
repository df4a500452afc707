"""Adds a load check to Ray's consistent hashing, which skips a replica only once it is full."""

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.request_router import PendingRequest, RunningReplica

from .affinity import is_overloaded


class AffinityRouter(ConsistentHashRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Returns tiers. Ray tries them in order, and takes the least loaded replica of each."""
        tiers = await super().choose_replicas(candidate_replicas, pending_request)
        loads = [self._load(replica) for replica in candidate_replicas]
        preferred = [tier for tier in tiers if not is_overloaded(self._load(tier[0]), loads)]
        return [*preferred, candidate_replicas]

    def _load(self, replica: RunningReplica) -> int:
        return self.replica_queue_len_cache.get(replica.replica_id) or 0
