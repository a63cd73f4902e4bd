"""Converting many models: from a folder, a glob or a manifest, resumably, in shards."""

from regraft.batch.entries import Entry, find_entries
from regraft.batch.journal import Record
from regraft.batch.running import run_batch
from regraft.batch.summary import Summary

__all__ = ["Entry", "Record", "Summary", "find_entries", "run_batch"]
