"""What both ends of a job's spool agree on. A record is one line of JSON with `version` and `type`."""

VERSION = 1
PHASE, SAMPLE, DROPPED = "job-phase", "job-sample", "dropped"
MAX_RECORD_BYTES = 16 * 1024
MAX_SPOOL_BYTES = 8 * 2**20  # the spool is in memory, under /run
COLUMNS = ("int", "double", "string", "string-list", "tag-set")
PHASE_FIGURES = (
    "seconds",
    "peak-host-bytes",
    "peak-gpu-bytes",
    "network-sent-bytes",
    "efa-sent-bytes",
    "declared-sent-bytes",
    "declared-received-bytes",
)
CONTEXT_FIELDS = {
    "job-id": str,
    "job-name": str,
    "attempt": int,
    "rank": int,
    "local-rank": int,
    "world-size": int,
    "user": str,
    "account": str,
    "cluster": str,
    "host": str,
}
