"""The commit id by which a streaming query's batch is written only once."""

from storage_core.engine import CommitId
from storage_core.errors import Unsupported

# A local property of the stream's thread and of its tasks. It is stored in the checkpoint, and made with it.
QUERY_ID = "sql.streaming.queryId"


def stream_commit_id(query: str | None, batch: int) -> CommitId:
    """A new checkpoint is a new query, so its batch 0 is not taken for a replay of the old one's."""
    if not query:
        raise Unsupported("This Spark does not name the running query, so a replay would double its rows.")
    return f"stream-{query}", batch
