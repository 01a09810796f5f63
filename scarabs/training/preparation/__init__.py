"""From a job's files to a cache of encoded rows."""
